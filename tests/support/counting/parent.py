"""Imports SGLang once, as on the GPU that is named, and forks for each launch that it is sent."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile

from specdial.tools.doctor import gpus
from support.counting.result import Count

PATIENCE = 600  # seconds for a launch
FORK = multiprocessing.get_context("fork")


def _child(function, arguments, log, pipe):
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    pipe.send(function(*arguments))


def _in_fork(function, *arguments):
    """Its result, or None if it died, and what it printed."""
    ours, theirs = FORK.Pipe(duplex=False)
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        child = FORK.Process(target=_child, args=(function, arguments, log, theirs))
        child.start()
        theirs.close()
        try:
            result = ours.recv()
        except EOFError:
            result = None
        child.join()
        log.seek(0)
        return result, log.read()


def answer(start, flags, *callers):
    result, log = _in_fork(start.start, flags, *callers)
    result = result or Count(error="The scheduler's process died.")
    result.log = log
    if "--speculative-disable-batch-threshold" in flags:
        result.forecast, foreseen = _in_fork(start.foresee, flags)
        result.log += "" if result.forecast else foreseen
    return result


def _import_sglang(name):
    gpu = gpus.pretend(name)
    from support.counting import kernels, memory

    kernels.install()
    memory.install(gpu)
    start = importlib.import_module("support.counting.start")
    importlib.import_module("sglang.srt.models.registry").ModelRegistry.get_supported_archs()
    gc.freeze()  # SGLang collects often
    return start


def main():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    start = _import_sglang(sys.argv[1])
    while sys.stdin.buffer.peek():
        pickle.dump(answer(start, *pickle.load(sys.stdin.buffer)), answers)
        answers.flush()


if __name__ == "__main__":
    main()
