"""The status and the setting of an `sglang.Engine`, which has no HTTP routes."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from specdial.control.status import Status
from specdial.errors import SpecdialError
from specdial.operating import values

Engine = Any


class EngineStatus(Status):
    ranks: list[Status]


def get_status(engine: Engine) -> EngineStatus:
    """The status of the first DP rank, with every rank's under `ranks`."""
    return _wait(engine, async_get_status(engine))


def set_policy(engine: Engine, value: object, resume: int | None = None) -> EngineStatus:
    """Sets a threshold, "auto", "off", "on" or a schedule, and returns the status that confirms it.

    A refused value raises SpecdialError, which is a ValueError, and changes nothing.
    """
    return _wait(engine, async_set_policy(engine, value, resume))


async def async_get_status(engine: Engine) -> EngineStatus:
    """As `get_status`, for code that runs in the engine's event loop."""
    manager = engine.tokenizer_manager
    if manager is None:
        raise SpecdialError("This engine takes no requests. Ask the one with node_rank 0.")
    manager.auto_create_handle_loop()  # or 0.5.9 hears no reply before its first request
    ranks = values.statuses(await manager.get_internal_state())
    return {**ranks[0], "ranks": ranks}


async def async_set_policy(
    engine: Engine, value: object, resume: int | None = None
) -> EngineStatus:
    """As `set_policy`, for code that runs in the engine's event loop."""
    wanted = values.parse(value, resume)
    before = await async_get_status(engine)  # SGLang alone would ignore our keys, and not say so
    settings = values.resolved(wanted, before["ranks"])

    from fastapi import HTTPException
    from sglang.srt.managers.io_struct import SetInternalStateReq

    request = SetInternalStateReq(server_args=values.changes(settings))
    try:
        await engine.tokenizer_manager.set_internal_state(request)
    except HTTPException as refusal:
        raise SpecdialError(refusal.detail) from None
    deadline = time.monotonic() + values.CONFIRM_SECONDS
    while True:
        status = await async_get_status(engine)
        fault = values.unconfirmed(status["ranks"], settings)
        if fault is None:
            return status
        if time.monotonic() > deadline:
            raise SpecdialError(fault)
        await asyncio.sleep(values.CONFIRM_EVERY)


def _wait(engine: Engine, call: Coroutine[Any, Any, EngineStatus]) -> EngineStatus:
    """As the engine's own methods do, this needs a loop that nothing else is running."""
    loop: asyncio.AbstractEventLoop = engine.loop
    if loop.is_running():
        call.close()
        raise SpecdialError(
            "The engine's event loop is running. Await specdial.async_get_status or "
            "specdial.async_set_policy in that loop."
        )
    return loop.run_until_complete(call)
