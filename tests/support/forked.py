"""Real SGLang servers that are forked from a process with SGLang imported, and carry a probe.

test_launch.py and test_packaging.py start servers as operators do, with spawned schedulers.
"""

import concurrent.futures
import contextlib
import io
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Client as Connection

import psutil

from specdial import cli
from specdial.errors import SpecdialError
from specdial.tools.server import CPU_FLAGS, Server
from support import second_opinion

KEY = "admin-key-of-the-tests"
SKIP_DRAFT_CHECK = "--speculative-skip-draft-check"

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["support.preload"])


def _share_one_core():
    """Tiny ranks mostly wait for each other, which on a busy machine takes longer across cores.

    Gloo's thread also spins if it interrupts the one that it waits for.
    """
    os.sched_setaffinity(0, {psutil.Process().cpu_num()})
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _serve(flags, variables, condition, fault, owner):
    os.setsid()
    if "--tp-size" in flags:
        _share_one_core()
    os.environ.update(variables)
    folder = tempfile.tempdir = variables["TMPDIR"]
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)

    def end_with_owner():
        with contextlib.suppress(EOFError):
            owner.recv()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_owner, daemon=True).start()
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None

    from support import conditions, faults, probe

    # An unchecked draft may have tensors that never load. What memory held then decides the fill.
    unchecked = SKIP_DRAFT_CHECK in flags
    probe.install(folder, foreseeable=not unchecked and fault not in faults.UNFORESEEABLE)
    if condition:
        getattr(conditions, condition)()
    if fault:
        getattr(faults, fault)()
    sys.argv = ["sglang.launch_server", *flags]
    second_opinion.ask(flags, folder)
    runpy.run_module("sglang.launch_server", run_name="__main__")


def _command(arguments, variables, prepare, answer):
    os.environ.update(variables)
    if prepare:
        prepare()
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        status = cli.main(arguments)
    answer.send((status, output.getvalue()))


def in_fork(arguments, variables=None, prepare=None):
    """The exit status and output of a `specdial` command that would import SGLang."""
    ours, theirs = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(
        target=_command, args=(list(map(str, arguments)), variables or {}, prepare, theirs)
    )
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.join()


def call_in_fork(function, *args):
    """What a function of `support` returns in a process of its own, which it may wrap at will."""
    with concurrent.futures.ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(function, *args).result()


class ForkedServer(Server):
    def __init__(self, flags, environment=None, fault=None, condition=None):
        """`fault` names a function of faults.py, and `condition` one of conditions.py."""
        self.fault, self.condition = fault, condition
        self.may_surprise = bool(fault) or SKIP_DRAFT_CHECK in flags  # doctor, once weights load
        # /health then answers without generating, which would move the counters.
        quiet = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "false"}
        super().__init__(
            [*CPU_FLAGS, "--admin-api-key", KEY, *flags], {**quiet, **(environment or {})}
        )
        self.key, self.timeout = KEY, 180

    def _start(self, flags, variables):
        theirs, self._owner = _CONTEXT.Pipe(duplex=False)
        arguments = (flags, variables, self.condition, self.fault, theirs)
        self._process = _CONTEXT.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        threading.Thread(target=self._stop_on_failure, daemon=True).start()

    def wait(self, timeout=900):
        try:
            super().wait(timeout)
        except SpecdialError as error:
            excused = self.may_surprise and "Load weight" in self.log
            if "stopped while starting" in str(error) and not excused:
                second_opinion.assert_foresaw_stop(self.folder, self.log)
            raise
        second_opinion.assert_foresaw_start(self.folder)

    def _end(self):
        if not self._owner.closed:
            self._owner.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.join()

    @property
    def running(self):
        return self._process.is_alive()

    def _stop_on_failure(self):
        """A DP launcher outlives a failed scheduler, and its requests would wait for ever."""
        with contextlib.suppress(OSError):
            while not self._owner.closed:
                if "hit an exception" in self.log:
                    time.sleep(1)
                    return self._owner.close()
                time.sleep(1)

    def call(self, path, body=None):
        try:
            return super().call(path, body)
        except OSError as error:
            error.add_note("The server's log ends:\n" + self.log[-1100:])
            raise

    def assert_on_loopback(self):
        first = psutil.Process(self.pid)
        for process in [first, *first.children(recursive=True)]:
            sockets = process.net_connections()
            listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
            assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    def probe_all(self, name, *args):
        """Calls a method of probe.Probe in every scheduler, between two steps."""
        connections = [Connection(str(path)) for path in sorted(self.folder.glob("probe-*"))]
        for connection in connections:
            connection.send((name, args))
        answers = []
        for connection in connections:
            with connection:
                assert connection.poll(self.timeout), f"the probe did not answer {name}"
                answers.append(connection.recv())
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    def probe(self, name, *args):
        return self.probe_all(name, *args)[0]
