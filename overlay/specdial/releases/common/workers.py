"""Finds the driver for the worker that SGLang has made, and counts the passes of its draft."""

import pkgutil
from collections.abc import Callable, Collection
from typing import Any

from specdial.catalog.methods import Method
from specdial.control.settings import THRESHOLD, flag
from specdial.control.status import Counters
from specdial.errors import SpecdialError
from specdial.runtime.base import Driver, Worker
from specdial.wrapping import wrap


def require_known(name: str, known: Collection[str]) -> str:
    if name not in known:
        raise SpecdialError(
            f"specdial cannot switch SGLang's {name}, only {', '.join(known)}. "
            f"Remove {flag(THRESHOLD)}."
        )
    return name


def driver_builder(method: Method, adapter: str, worker: Worker) -> Callable[..., Driver]:
    drivers = method.drivers.get(adapter, {})
    path = drivers[require_known(type(worker).__name__, drivers)]
    build: Callable[..., Driver] = pkgutil.resolve_name(path)
    return build


def count_passes(counters: Counters, owner: Any, method: str, passes: int) -> None:
    """Counts at the runners, since a graph's replay runs no Python of the model."""

    def counted(stock: Any, *args: Any, **kwargs: Any) -> Any:
        counters.draft_forwards += passes
        return stock(*args, **kwargs)

    if owner is not None:
        wrap(owner, method, counted)
