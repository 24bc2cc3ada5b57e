"""A fill for any draft of one layer: its own forward pass, stopped once its cache is written.

Quantised weights, fp8 scales and positions then come from SGLang's own code.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from specdial.runtime.upkeep.fill import eagle3_features
from specdial.wrapping import swapped

WRITERS = ("set_kv_buffer", "set_mla_kv_buffer")  # of a KV pool
METADATA = ("forward_metadata", "forward_decode_metadata")  # of an attention backend
# Where a backend keeps those to which it passes the whole batch.
INNER = ("full_attn_backend", "decode_backend", "prefill_backend", "primary")
# Runs the draft's model on rows of states, tokens, positions and slots, with no attention metadata.
RunRows = Callable[[Tensor, Tensor, Tensor, Tensor], None]


class Written(BaseException):
    """Ends a pass of the draft. It is no Exception, so that no handler of SGLang's takes it."""


@contextlib.contextmanager
def stopping_after(owners: list[Any], names: tuple[str, ...]) -> Iterator[None]:
    """The block ends once one of these methods returns."""

    def stopping(stock: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs)
            raise Written

        return run

    with contextlib.suppress(Written), contextlib.ExitStack() as stack:
        for owner in owners:
            found = {name: getattr(owner, name) for name in names if hasattr(owner, name)}
            stack.enter_context(swapped(owner, **{n: stopping(f) for n, f in found.items()}))
        yield


class NoMetadata:
    """Has what a backend reads before it stores K and V. To read more is to begin attention, so
    that ends the pass too: some backends store with a fused kernel, and never call the pool."""

    def __init__(self) -> None:
        self.swa_out_cache_loc = None
        self.windows: dict[str, Any] = {}
        self.decode_wrapper, self.decode_wrappers = self, [self, self]

    def __getattr__(self, name: str) -> Any:
        raise Written


@contextlib.contextmanager
def without_metadata(backend: Any) -> Iterator[None]:
    """What the backend has is another batch's, or none at all."""
    with contextlib.ExitStack() as stack:
        own = vars(backend)
        stack.enter_context(swapped(backend, **{n: NoMetadata() for n in METADATA if n in own}))
        for name in INNER:
            if hasattr(own.get(name), "init_forward_metadata"):
                stack.enter_context(without_metadata(own[name]))
        yield


def join_side_streams(model: Any) -> None:
    """A capture cannot end while a stream that a stopped layer has forked is still apart."""
    if not (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()):
        return
    streams = {getattr(module, "alt_stream", None) for module in model.modules()}
    for stream in filter(None, streams):
        with torch.cuda.stream(stream):
            forked = torch.cuda.is_current_stream_capturing()
        if forked:
            torch.cuda.current_stream().wait_stream(stream)


def own_features(model: Any, hidden: Tensor) -> Tensor:
    """The states that a parked request keeps. Never `hidden`, which may be a graph's output."""
    inner = getattr(model, "model", None)
    if "Eagle3" in type(model).__name__:
        return eagle3_features(inner, hidden)
    return hidden.clone()


class ForwardFill:
    """Each row is a decode step of its own, since K and V depend on no other row."""

    def __init__(self, runner: Any, run_rows: RunRows) -> None:
        self.runner, self.model = runner, runner.model
        self.run_rows = run_rows
        pool = runner.token_to_kv_pool
        self.pools = [pool, *([pool.full_kv_pool] if hasattr(pool, "full_kv_pool") else [])]

    def features(self, hidden: Tensor) -> Tensor:
        return own_features(self.model, hidden)

    def write(
        self, features: Tensor, next_tokens: Tensor, positions: Tensor, slots: Tensor
    ) -> None:
        with stopping_after(self.pools, WRITERS), without_metadata(self.runner.attn_backend):
            # A layer may add to its input in place, and a parked request keeps `features`.
            self.run_rows(features.clone(), next_tokens, positions, slots)
            raise RuntimeError("its attention backend does not write through the pool")
        join_side_streams(self.model)
