"""What each of SGLang's attention backends allocates for its graphs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

MIB = 1 << 20
WRAPPER = 8 * MIB  # each of FlashInfer's wrappers has a buffer for its plan
COUNTERS = 4 * MIB  # of TensorRT-LLM's kernels, in each backend. It is rounded up.
# A backend's lengths and offsets, in bytes.
EACH_BACKEND, EACH_PAGED_BACKEND, EACH_TOKEN = 88, 128, 32
EACH_REQUEST = 24  # Triton's and FlashInfer's have these for all that may run
MOST_CORES = 304  # of any device. Triton's backend has scratch for each.
VERIFY_SPLITS = 16  # the most into which its verify cuts a context
COMPRESSION = 128  # tokens for a key, in the layers of DeepSeek-V4 that read the whole context
FLASH_ATTENTION = ("fa3", "fa4")
PAGED = (*FLASH_ATTENTION, "trtllm_mha", "flashmla", "cutlass_mla")
OVER_FLASHINFER = ("trtllm_mla", "cutedsl_mla")  # they allocate all that its MLA backend does
SPARSE = ("dsa", "nsa")
OURS_ON_CPU = ("intel_amx", "torch_native")  # the CPU back end takes the place of these

# The kinds of table. Each is as wide as the context, and is written before every replay.
PAGES, WINDOW_PAGES, ROWS, MASK = "pages", "window pages", "rows", "mask"
INDICES, WINDOW_INDICES, LONG_INDICES = "indices", "window indices", "long indices"


@dataclass(frozen=True)
class Model:
    """One rank's share of a target or a draft."""

    context: int
    vocabulary: int
    state_bytes: int  # of one token's hidden state
    layers: int = 1
    heads: int = 1
    value_width: int = 128
    query_bytes: int = 0  # of one token, for MLA
    latent: bool = False  # MLA
    page_size: int = 1
    window: int = 0  # of its sliding layers
    kv_splits: int = 8  # into which Triton's decode kernel cuts a context
    decode_backend: str = "flashinfer"
    verify_backend: str = "flashinfer"  # the draft's extend takes it too

    @property
    def pages(self) -> int:
        return math.ceil(self.context / self.page_size)


class Role(Enum):
    DECODE = auto()
    VERIFY = auto()
    DRAFT_STEPS = auto()
    DRAFT_EXTEND = auto()


class Runner(NamedTuple):
    """A graph runner with its attention backend. With no sizes, the backend alone."""

    model: Model
    role: Role
    sizes: list[int]
    width: int  # tokens for each request
    topk: int = 1
    steps: int = 0  # of DRAFT_STEPS, which has a backend for each but the last
    drafts: bool = False  # whether its model is the draft
    one_worker: bool = True  # the later generation of SGLang
    layer: int = 0  # of a draft that has one for each guess

    @property
    def requests(self) -> int:
        return max(self.sizes, default=0)

    @property
    def tokens(self) -> int:
        return self.requests * self.width

    @property
    def backends(self) -> int:
        return self.steps - 1 if self.steps else 1

    @property
    def kinds_of_step(self) -> int:
        """A backend that is built under speculation prepares to decode, verify and extend."""
        return 1 if self.role is Role.DECODE and not self.drafts else 3

    @property
    def backend(self) -> str:
        decodes = self.role in (Role.DECODE, Role.DRAFT_STEPS)
        return self.model.decode_backend if decodes else self.model.verify_backend


class Table(NamedTuple):
    kind: str
    size: int  # in bytes
    copies: int = 1  # that SGLang makes. One is in use at a time, or all hold the same.


def tables(runner: Runner) -> Iterator[Table]:
    model, backend = runner.model, runner.backend
    cells = runner.tokens * model.context
    if not runner.sizes:
        return
    if backend in FLASH_ATTENTION:
        yield from _page_tables(runner)
    elif backend in SPARSE:
        yield from (Table(f"{ROWS} {step}", cells * 4) for step in range(runner.backends))
    elif backend == "triton":
        yield Table(LONG_INDICES, (runner.steps or 1) * cells * 8)
        if not runner.steps and (runner.role is Role.VERIFY or not runner.one_worker):
            yield Table(MASK, cells + runner.tokens * runner.width)
    elif backend == "flashinfer" or backend in OVER_FLASHINFER:
        if runner.steps:
            yield Table(INDICES, runner.steps * cells * 4)
        elif model.latent:
            yield Table(INDICES, runner.requests * model.context * 4)
        else:
            yield from (Table(INDICES, cells * 4), Table(MASK, cells))
            yield Table(WINDOW_INDICES, cells * 4 * bool(model.window))


def _page_tables(runner: Runner) -> Iterator[Table]:
    """FlashAttention prepares for every kind of step in each backend."""
    model, backends = runner.model, runner.backends
    size = runner.requests * model.pages * 4
    kinds_of_step = runner.kinds_of_step
    yield Table(PAGES, size, backends * (kinds_of_step + (kinds_of_step > 1)))
    yield Table(WINDOW_PAGES, size * bool(model.window), backends * kinds_of_step)
    if runner.topk > 1:  # a tree's tables have a cell for each token, whatever the page size
        yield Table(PAGES, runner.requests * model.context * 4, 2 * backends)
        if runner.role is Role.VERIFY and runner.one_worker:
            yield Table(MASK, runner.tokens * (model.context + runner.width))


def buffers(runner: Runner, cap: int) -> int:
    """All but the tables."""
    backend = runner.backend
    fixed = EACH_PAGED_BACKEND if backend in PAGED else EACH_BACKEND
    small = runner.backends * (fixed + EACH_TOKEN * runner.tokens)
    if backend not in PAGED:
        branches = runner.topk if runner.steps else 1
        small += runner.backends * EACH_REQUEST * cap * branches
    if backend == "flashinfer":
        return small + _flashinfer(runner)
    if backend in OVER_FLASHINFER:
        return small + _over_flashinfer(runner)
    if backend == "trtllm_mha":  # it extends FlashInfer's, and has that one's eager wrappers
        small += _eager_wrappers(runner) + runner.backends * COUNTERS
    if not runner.sizes:
        return small
    if backend == "triton":
        return small + _triton(runner)
    if backend in PAGED:
        return small + _paged(runner)
    if backend in SPARSE:
        return small + _sparse(runner)
    if backend == "dsv4":  # a step lists each token's compressed keys, and the pages that hold them
        return small + 2 * runner.tokens * runner.model.context // COMPRESSION * 4
    if backend in OURS_ON_CPU:
        return small + _cpu(runner)
    # Others are taken to have a table row and a mask for each token.
    return small + runner.backends * runner.tokens * runner.model.context * 5


def verify_scratch(runner: Runner) -> int:
    """What Triton's kernel for a chain takes during one call, from the pool that graphs share."""
    model = runner.model
    splits = runner.role is Role.VERIFY and runner.one_worker and runner.topk == 1
    if runner.backend != "triton" or model.latent or not splits:
        return 0
    rows = runner.requests * power_of_two(runner.width)
    return rows * model.heads * VERIFY_SPLITS * (model.value_width + 1) * 4


def _eager_wrappers(runner: Runner) -> int:
    kinds = 2 if runner.model.window else 1  # sliding layers have wrappers of their own
    return runner.backends * (1 + kinds * (1 if runner.steps else 3)) * WRAPPER


def _flashinfer(runner: Runner) -> int:
    in_graphs = runner.backends * len(runner.sizes) * (2 if runner.model.window else 1) * WRAPPER
    return _eager_wrappers(runner) + in_graphs + _window_rails(runner, 4)


def _window_rails(runner: Runner, item_bytes: int) -> int:
    """Of the draft's steps."""
    return (
        runner.steps * runner.tokens * runner.model.context * item_bytes * bool(runner.model.window)
    )


def _over_flashinfer(runner: Runner) -> int:
    """A table of pages, padded queries and outputs, and the wrappers for eager steps."""
    model = runner.model
    own = runner.requests * model.pages * 4 + 2 * runner.tokens * model.query_bytes
    return runner.backends * (own + 4 * WRAPPER + COUNTERS)


def _sparse(runner: Runner) -> int:
    model = runner.model
    return runner.backends * runner.tokens * model.query_bytes


def _triton(runner: Runner) -> int:
    model = runner.model
    scratch = runner.tokens * model.heads * model.kv_splits * (model.value_width + 1) * 4
    if runner.one_worker:
        scratch += MOST_CORES * 16 * (power_of_two(model.value_width) + 3) * 4
    if runner.steps:
        return runner.backends * scratch + _window_rails(runner, 8)
    return scratch + runner.tokens * model.window * 8


def _paged(runner: Runner) -> int:
    model = runner.model
    needed = runner.kinds_of_step * 8 * model.pages
    if runner.topk > 1:
        needed += runner.tokens * runner.width * 4
        needed += EACH_PAGED_BACKEND + EACH_TOKEN * runner.tokens  # its branches have lengths too
        if model.window:
            needed += runner.tokens * model.context * 4
    needed *= runner.backends
    if runner.backend not in FLASH_ATTENTION:  # their pages are large, so their tables are small
        needed += sum(table.size * table.copies for table in _page_tables(runner))
    return needed


def _cpu(runner: Runner) -> int:
    """Each imitated graph keeps its requests' slots, and a bias for each query and key."""
    model, biases = runner.model, 2 if runner.model.window else 1
    request = model.context * (8 + biases * runner.width * 4) + runner.width * 16
    return runner.backends * sum(runner.sizes) * request


def power_of_two(least: float) -> int:
    return 1 << max(math.ceil(math.log2(least)), 0)
