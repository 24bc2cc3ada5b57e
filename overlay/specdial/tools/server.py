"""An SGLang server on loopback that never outlives its owner."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from specdial.errors import SpecdialError
from specdial.operating.client import Client, RequestError

# Idle schedulers spin and OpenMP threads wait busily, so servers that share cores need these.
CPU_FLAGS = ("--device", "cpu", "--sleep-on-idle")
CPU_ENVIRONMENT = {"SPECDIAL_CPU": "1", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}

# Ends the whole process group once the owner's end of a pipe closes, even if it was killed.
_WATCHDOG = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'


def free_port() -> int:
    """Not an ephemeral one: SGLang derives further ports by adding up to 10,000."""
    for port in random.SystemRandom().sample(range(20000, 22000), 200):
        with contextlib.suppress(OSError):
            for offset in (0, *range(233, 245)):  # DP attention takes these as well
                with socket.socket() as listener:
                    listener.bind(("127.0.0.1", port + offset))
            return port
    raise SpecdialError("No port from 20000 to 21999 is free. Stop what is listening there.")


class Server(Client):
    """Starts at once, so that several can load together. Call `wait` before the first request."""

    def __init__(
        self,
        flags: Sequence[object],
        environment: Mapping[str, str] | None = None,
        launcher: Sequence[object] = (sys.executable, "-m", "sglang.launch_server"),
    ) -> None:
        port = free_port()
        super().__init__(f"http://127.0.0.1:{port}")
        self._folder = tempfile.TemporaryDirectory(prefix="specdial-server-")
        self.folder = Path(self._folder.name)
        self.launcher = list(map(str, launcher))
        # With TMPDIR there, its sockets and rendezvous files go when the folder does.
        variables = {"TMPDIR": str(self.folder), **(environment or {})}
        (self.folder / "log").touch()
        self._start([*map(str, flags), "--host", "127.0.0.1", "--port", str(port)], variables)

    def _start(self, flags: list[str], variables: dict[str, str]) -> None:
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", _WATCHDOG, "sh", *self.launcher, *flags],
                env={**os.environ, **variables},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self._process.pid

    def _end(self) -> None:
        assert self._process.stdin is not None
        if not self._process.stdin.closed:  # until then the watchdog keeps the group's id ours
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.stdin.close()
        self._process.wait()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def wait(self, timeout: float = 900) -> None:
        deadline = time.monotonic() + timeout
        # Under DP attention the launcher outlives a scheduler that has failed.
        while (
            alive := self.running and "hit an exception" not in self.log
        ) and time.monotonic() < deadline:
            with contextlib.suppress(OSError, RequestError):
                self.call("/health")
                return
            time.sleep(0.2)
        outcome = f"took over {timeout:.0f} s" if alive else "stopped"
        tail = "\n".join(self.log.splitlines()[-40:])
        raise SpecdialError(f"The server {outcome} while starting. Its log ends:\n{tail}")

    def stop(self) -> None:
        self._end()
        with contextlib.suppress(OSError):
            self._folder.cleanup()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
