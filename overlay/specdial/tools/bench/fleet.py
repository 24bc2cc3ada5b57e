"""Starts the variants' servers: together while memory allows, and otherwise in turn."""

import contextlib
import itertools
import os
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from specdial.errors import SpecdialError
from specdial.tools.bench import core, memory
from specdial.tools.bench.progress import Progress
from specdial.tools.bench.targets import Target
from specdial.tools.bench.variants import LEARNING, Launch
from specdial.tools.server import CPU_ENVIRONMENT, Server

HEADROOM = 1.25  # over the largest server so far, for another one to be started beside it
START_SECONDS = 3600
# In small pages, the CPU server that starts first gets the most scattered memory, and is slower.
ON_CPU = {**CPU_ENVIRONMENT, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Start(NamedTuple):
    """A kind of step in the progress. It ends once the server has warmed up."""

    learners: int


def start_of(names: Iterable[str]) -> Start:
    return Start(sum(name in LEARNING for name in names))


class Fleet:
    def __init__(
        self, launches: list[Launch], in_turn: bool, notes: list[str], progress: Progress
    ) -> None:
        self.waiting, self.in_turn, self.notes = list(launches), in_turn, notes
        self.progress = progress
        self.left_out: set[str] = set()  # the variants that SGLang refused
        self.servers: dict[Server, list[Target]] = {}
        self.host_need, self.gpu_needs = 0.0, [0.0] * len(memory.free_gpu_mib())

    @contextlib.contextmanager
    def next_group(self, prepare: Callable[[list[Target]], None]) -> Iterator[list[Target]]:
        """As many of the waiting servers as fit. `prepare` loads each, so its size is known."""
        with contextlib.ExitStack() as stack:
            self.servers = {}
            while self.waiting and (not self.servers or self._another_fits()):
                free = memory.free_gpu_mib()
                launch = self.waiting.pop(0)
                if server := self._start(launch, stack):
                    prepare(self.servers[server])
                    self._weigh(server, free)
                else:
                    self.left_out.update(launch.variants)
                self.progress.advance(start_of(launch.variants), "The start has ended")
            try:
                yield [target for targets in self.servers.values() for target in targets]
            except (SpecdialError, OSError) as error:
                for server, targets in self.servers.items():
                    if not server.running or "hit an exception" in server.log:
                        tail = "\n".join(server.log.splitlines()[-25:])
                        raise SpecdialError(
                            f"The {targets[0].name} server stopped. Its log ends:\n{tail}"
                        ) from error
                raise

    def share_a_core(self) -> None:
        for server, targets in self.servers.items():
            for target in targets:
                target.clock = core.share(server.pid)

    def note_memory(self) -> None:
        for server, targets in self.servers.items():
            for target in targets:
                target.memory["host_mib"] = round(memory.host_mib(server.pid)[1])

    def _another_fits(self) -> bool:
        on_cpu = all(t.info.get("device") == "cpu" for ts in self.servers.values() for t in ts)
        gpus = zip(memory.free_gpu_mib(), self.gpu_needs, strict=False)
        return (
            not self.in_turn
            and (on_cpu or bool(self.gpu_needs))
            and memory.free_host_mib() > HEADROOM * self.host_need
            and all(free >= HEADROOM * need for free, need in gpus)
        )

    def _weigh(self, server: Server, free_before: list[float]) -> None:
        self.host_need = max(self.host_need, memory.host_mib(server.pid)[0])
        taken = [old - new for old, new in zip(free_before, memory.free_gpu_mib(), strict=False)]
        if taken:
            self.gpu_needs = [max(pair) for pair in zip(taken, self.gpu_needs, strict=False)]
            for target in self.servers[server]:
                target.memory["gpu_mib"] = round(sum(taken))

    def _start(self, launch: Launch, stack: contextlib.ExitStack) -> Server | None:
        names, key = ", ".join(launch.variants), secrets.token_hex()
        self.progress.announce(f"Starting {names}")
        # 1.0.1 takes no live change without a key.
        flags = [*launch.flags, "--admin-api-key", key]
        for name, text in launch.files.items():
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "config.json")
            path.write_text(text)
            flags += [name, str(path)]
        on_cpu = ("--device", "cpu") in itertools.pairwise(flags)
        variables = {k: os.environ.get(k, v) for k, v in ON_CPU.items() if on_cpu}
        server = stack.enter_context(Server(flags, variables))
        server.key = key
        try:
            server.wait(START_SECONDS)
            info = server.call("/server_info")
            if launch.optional and not info.get("speculative_adaptive"):
                raise SpecdialError("SGLang turns it off under these flags")
        except SpecdialError as error:
            if not launch.optional:
                raise SpecdialError(f"{names}: {error}") from None
            server.stop()
            reason = str(error).splitlines()[-1].strip().rstrip(".")
            self.notes.append(f"{names} is left out: {reason}.")
            return None
        self.servers[server] = [
            Target(name, server, server, info, setting) for name, setting in launch.variants.items()
        ]
        return server
