"""Lives in a scheduler process: notes which torch operations, files and hooks of ours it runs."""

import functools
import gc
import inspect
import re
import sys
from types import FunctionType

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from specdial.cpu.graphs import ImitatedGraph
from specdial.wrapping import wrap

PROBES_MODULES = ("support.probe", "support.arrivals", __name__)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.stand_in = [], None

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        if not operation.is_view:
            frame = sys._getframe(1)
            while "/torch/" in frame.f_code.co_filename:
                frame = frame.f_back
            self._note(frame, operation)
        return operation(*args, **(kwargs or {}))

    def _note(self, frame, operation):
        """A call of the CPU back end counts once, since it stands for one kernel."""
        stand_in, name = None, f"{frame.f_code.co_name} {operation.__name__}"
        while re.search("specdial(_dev)?/cpu/", frame.f_code.co_filename):
            stand_in, name, frame = frame, frame.f_code.co_name, frame.f_back
        if stand_in is None or stand_in is not self.stand_in:
            self.names.append(name)
        self.stand_in = stand_in


def count_operations(scheduler):
    counter = Operations()

    def counting(stock, *args, **kwargs):
        with counter:
            return stock(*args, **kwargs)

    def replay(stock, graph):
        with _disable_current_modes():
            stock(graph)
        counter.names.append("replay")

    wrap(scheduler, "get_next_batch_to_run", counting)
    wrap(scheduler, "run_batch", counting)
    wrap(ImitatedGraph, "replay", replay)
    if scheduler.specdial:  # it has bound the method already
        fill = scheduler.specdial.driver.upkeep.graphs
        fill.replays = [each.__self__.replay for each in fill.replays]
    return counter


def trace_files(scheduler):
    """A set that grows by each file of specdial that the scheduler runs."""
    files = set()

    def note_file(frame, event, _):
        path = frame.f_code.co_filename.partition("overlay/specdial/")[2]
        by = frame.f_locals.get("wrapper", print).__module__ if path == "wrapping.py" else ""
        if event == "call" and path and not by.startswith((*PROBES_MODULES, "specdial.cpu.")):
            files.add(path)

    def profile(stock, *args, **kwargs):
        sys.setprofile(note_file)  # it holds only for the thread that sets it
        return stock(*args, **kwargs)

    wrap(scheduler, "get_next_batch_to_run", profile)
    return files


def _wrapper(item):
    """What `wrap` was given, if it made this object."""
    if type(item) is functools.partial and hasattr(item, "__wrapped__"):
        return item.func
    if type(item) is FunctionType and item.__code__.co_filename.endswith("specdial/wrapping.py"):
        return inspect.getclosurevars(item).nonlocals.get("wrapper", print)
    return print


def wrapped_functions():
    """The file and name of everything in SGLang that the switch has wrapped."""
    found = set()
    gc.unfreeze()
    for function in gc.get_objects():
        by = _wrapper(function).__module__ or ""
        ours = by.startswith("specdial.") and not by.endswith(
            (".cpu", ".cpu_models", ".cpu_blocks")
        )
        if ours and function.__module__.startswith("sglang."):
            path = function.__module__.removeprefix("sglang.").replace(".", "/")
            found.add((f"{path}.py", function.__qualname__))
    return found
