"""Asks SGLang what the KV cache would get, with another cap on requests or with less memory."""

import contextlib
import functools
import gc
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import get_context, get_schedule, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from specdial.releases.common import forecast
from specdial.releases.common.lookup_flags import is_alone
from specdial.releases.common.preview import Preview
from specdial.releases.sglang_0_5_23.stock_limits import stock_shape
from specdial.runtime.graphs.fit import Pool
from specdial.runtime.upkeep.coverage import attention_ranks
from specdial.wrapping import swapped


class Size(NamedTuple):
    tokens: int
    requests: int  # that a rank can run


@contextlib.contextmanager
def measured_once() -> Iterator[None]:
    """Free memory is read at the first question only, so that the answers can be compared."""
    measure = functools.cache(kv_cache_configurator.get_available_gpu_memory)
    with (
        swapped(kv_cache_configurator, get_available_gpu_memory=measure),
        swapped(gc, collect=functools.cache(gc.collect)),
    ):
        yield


def of(configurator: Any, available: Callable[[], int], preview: Preview) -> Pool:
    """`available` gives the bytes for the KV cache, under the arguments that are in force."""
    args, shape = preview.args, stock_shape(preview.server_args, preview.target)

    def size(taken: float, cap: int, **shape: int) -> Size:
        with trying(cap, shape):
            try:
                config = configurator.config_from_budget(int(available() - taken))
                tokens = config.max_total_num_tokens
                return Size(tokens, configurator.resolve_max_num_reqs(tokens))
            except (AssertionError, RuntimeError, ValueError):  # there is no room
                return Size(0, 0)

    # Stock speculation keeps all of a hybrid's scratch.
    whole = inspect.unwrap(KVCacheConfigurator._handle_max_mamba_cache)
    with swapped(KVCacheConfigurator, _handle_max_mamba_cache=whole), as_stock(configurator):
        stock = size(0, preview.stock_cap, **shape)
    return Pool(
        tokens=lambda taken, cap: size(taken, cap * attention_ranks(args)).tokens,
        stock_tokens=stock.tokens,
        most_bytes=forecast.most_bytes(args),
        requests=lambda cap: size(0, cap * attention_ranks(args)).requests,
    )


def plain_cap(configurator: Any, available: Callable[[], int]) -> int:
    """The cap that SGLang gives a rank without speculation, which follows from its KV cache."""
    with trying(None, {}), without_speculation(configurator):
        tokens = configurator.config_from_budget(available()).max_total_num_tokens
        return int(configurator.resolve_max_num_reqs(tokens))


def without_speculation(configurator: Any) -> contextlib.AbstractContextManager[None]:
    return swapped(configurator, spec_algorithm=SpeculativeAlgorithm.NONE)


def as_stock(configurator: Any) -> contextlib.AbstractContextManager[None]:
    """Without our flags, a server that has lookup alone would not speculate."""
    return without_speculation(configurator) if is_alone(get_spec()) else contextlib.nullcontext()


@contextlib.contextmanager
def trying(cap: int | None, shape: dict[str, int]) -> Iterator[None]:
    """Sizing logs, and sets the size of a hybrid's pool of states. In this block neither lasts."""
    schedule, silenced = get_schedule(), logging.root.manager.disable
    states = schedule.max_mamba_cache_size
    logging.disable(logging.WARNING)
    try:
        with (
            swapped(get_context(), _overrides_log=[]),
            schedule.override(max_running_requests=cap, max_mamba_cache_size=states),
            get_spec().override(**shape),
        ):
            yield
    finally:
        logging.disable(silenced)
