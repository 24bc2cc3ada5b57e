"""Launches SGLang with schedulers that can record their steps and count waits for the device.

While the file `steps` exists in the server's TMPDIR, each decode step adds a line to it. Waits are
counted only while `waits` exists too, since that slows a step. While `lookups` exists, the steps
take each mode that has lookup's guesses in turn.
"""

import contextlib
import itertools
import json
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specdial.control.auto import Planner
from specdial.control.modes import SKIPPED
from specdial.control.policy import Decision
from specdial.runtime.base import NO_STEP
from specdial.wrapping import wrap

READS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2")
PACKAGE = f"{Path(__file__).parents[2]}/"
TOTALS = {"timed": 0, "modes": 0}  # steps whose time has reached auto, and modes that take turns


def _waits(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> bool:
    if name in READS:
        return bool(args[0].device.type == device)
    if name == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "copy_":
        return bool(args[0].device.type != args[1].device.type and not any(args[2:]))
    if name == "_to_copy" and kwargs.get("device") and not kwargs.get("non_blocking"):
        return bool(kwargs["device"].type != args[0].device.type)
    return False


class Waits(TorchDispatchMode):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.total, self.ours = device, 0, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _waits(op.overloadpacket.__name__, args, kwargs or {}, self.device):
            self.count()
        return op(*args, **(kwargs or {}))

    def count(self) -> None:
        frame: Any = sys._getframe()
        files = []
        while frame:
            files.append(frame.f_code.co_filename)
            frame = frame.f_back
        callers = [file for file in files if "/torch/" not in file and file != __file__]
        # The CPU back end stands in for kernels, which would not wait.
        if not any(
            file.startswith(PACKAGE) and "/cpu" in file[len(PACKAGE) - 1 :] for file in files
        ):
            self.total += 1
            self.ours += callers[0].startswith(PACKAGE)


def _used_bytes(device: str) -> int:
    """By this process alone, since the check's servers share the device."""
    if device == "cpu":
        return int(psutil.Process().memory_info().rss)
    return int(torch.get_device_module(device).memory_reserved())


def _learn(stock: Any, planner: Planner, timings: Any, *args: Any, **kwargs: Any) -> Any:
    TOTALS["timed"] += sum(timing.seconds > 0 for timing in timings)
    return stock(planner, timings, *args, **kwargs)


class InTurn:
    """A policy. Each mode has three steps, since a draft model may need two to catch up."""

    def __init__(self, modes: list[int]) -> None:
        self.modes = itertools.cycle(mode for mode in modes for _ in range(3))

    def decode(self, requests: int) -> Decision:
        return Decision(next(self.modes), "gpu-check is running")

    def prefill(self, running: int, admitted: int) -> bool:
        return True


def _take_turns(switch: Any) -> None:
    """Until the next live change. With no draft, every depth is lookup's."""
    if not isinstance(switch.policy, InTurn):
        modes = [mode for mode in switch.modes if mode > SKIPPED] or switch.modes[1:]
        TOTALS["modes"] = len({*modes, switch.full_depth})
        switch.force(InTurn([0, switch.full_depth, *modes]))


def _run_batch(stock: Any, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    record = Path(os.environ["TMPDIR"], "steps")
    if record.with_name("lookups").exists():
        _take_turns(scheduler.specdial.switch)
    if not (batch.forward_mode.is_decode() and record.exists()):
        return stock(scheduler, batch, *args, **kwargs)
    step = {
        "process": os.getpid(),
        "started": time.perf_counter(),
        "requests": len(batch.reqs),
        "context": sum(req.seqlen for req in batch.reqs),
        **TOTALS,
    }
    if record.with_name("waits").exists():
        device = torch.device(scheduler.device).type
        with Waits(device) as waits:
            result = stock(scheduler, batch, *args, **kwargs)
        step.update(waits=waits.total, ours=waits.ours, bytes=_used_bytes(device))
    else:
        result = stock(scheduler, batch, *args, **kwargs)
    ran = getattr(result, "specdial_step", NO_STEP)
    step.update(depth=ran.depth, mode=ran.mode, graph=bool(result.can_run_cuda_graph))
    with contextlib.suppress(FileNotFoundError):  # it must not make the file again
        descriptor = os.open(record, os.O_WRONLY | os.O_APPEND)
        with os.fdopen(descriptor, "w") as file:
            print(json.dumps(step), file=file)
    return result


def install() -> None:
    from sglang.srt.managers.scheduler import Scheduler

    wrap(Scheduler, "run_batch", _run_batch)
    wrap(Planner, "learn", _learn)


def enter(module_name: str) -> None:
    """For a launcher to call with its `__name__`."""
    if module_name == "__main__":
        runpy.run_module("sglang.launch_server", run_name="__main__")
    elif module_name == "__mp_main__":  # a process that SGLang has spawned
        install()


enter(__name__)
