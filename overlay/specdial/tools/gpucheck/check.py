"""Checks one launch, with three servers: always on, switching and plain."""

import contextlib
import secrets
import statistics
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from specdial import tables
from specdial.catalog.supported import RELEASES
from specdial.control.settings import LOOKUP, Settings, flag
from specdial.errors import SpecdialError
from specdial.tools.gpucheck import lookups, measure, policies, request_kinds, startup
from specdial.tools.gpucheck.measure import Tokens
from specdial.tools.gpucheck.plan import MAX_BATCH, Launch, Plan
from specdial.tools.gpucheck.report import Finding
from specdial.tools.server import CPU_ENVIRONMENT, Server

Row = list[float | None]  # seconds for a step, at each batch size


class Servers(contextlib.ExitStack):
    """The three, each started when it is first asked for."""

    def __init__(self, plan: Plan, launch: Launch, target: object, draft: object) -> None:
        super().__init__()
        plain = plan.plain_flags(launch, target)
        always = [*plain, *plan.speculative_flags(launch, draft)]
        # Starting under auto captures the most depths, so that live changes can do the rest.
        switching = [*always, "--speculative-disable-batch-threshold", "auto"]
        if plan.max_batch:
            switching += [MAX_BATCH, plan.max_batch]
        if lookup := plan.flags.value(flag(LOOKUP)):
            switching += [flag(LOOKUP), lookup]
        self.flags = {"always on": always, "switching": switching, "plain": plain}
        self.launcher = (sys.executable, "-m", plan.args.launcher)
        self.variables = {}
        if plan.args.device == "cpu":
            self.variables = {**CPU_ENVIRONMENT, "SPECDIAL_CPU_GRAPHS": "1"}
        if launch.worker:
            self.variables["SGLANG_ENABLE_SPEC_V2"] = str(launch.worker == "v2")
        self.running: dict[str, Server] = {}

    def start(self, name: str) -> Server:
        if name not in self.running:
            key = secrets.token_hex(16)  # 1.0.1 takes live changes only with one
            flags = [*self.flags[name], "--admin-api-key", key]
            server = Server(flags, self.variables, self.launcher)
            server.key = key
            self.running[name] = self.enter_context(server)
        return self.running[name]

    def ready(self, name: str) -> Server:
        server = self.start(name)
        try:
            server.wait(timeout=3600)
        except SpecdialError as error:
            self.stop(name)
            raise SpecdialError(f"{name}: {error}") from None
        return server

    def stop(self, name: str) -> None:
        self.running.pop(name).stop()

    def last_words(self) -> str:
        """The end of the log of each server that has failed while it served."""
        return "".join(
            f"\nThe log of the {name} server ends:\n" + "\n".join(server.log.splitlines()[-40:])
            for name, server in self.running.items()
            if not server.running or "hit an exception" in server.log
        )


class Effort(NamedTuple):
    """How many tokens each request generates."""

    burst: int
    timed: int
    auto: int


ON_CPU = Effort(burst=8, timed=10, auto=16)
ON_GPU = Effort(burst=128, timed=96, auto=128)


def _step_times(server: Server, ids: Tokens, sizes: list[int], effort: Effort) -> Row:
    return [measure.step_time(server, ids, size, effort.timed) for size in sizes]


def _table(sizes: list[int], rows: dict[str, Row]) -> Iterator[Finding]:
    columns = [tables.Column("ms, by batch size", "left")]
    columns += [tables.Column(str(size), width=7) for size in sizes]
    cells = [
        [name, *(None if seconds is None else f"{seconds * 1000:.2f}" for seconds in row)]
        for name, row in rows.items()
    ]
    header, *lines = tables.table(columns, cells)
    yield Finding("step times", None, header)
    for line in lines:
        yield Finding("", None, line)


def _host_waits(ours: measure.Audit, plain: measure.Audit, stock: measure.Audit) -> Finding:
    return Finding(
        "host waits",
        not ours.ours and ours.waits <= max(plain.waits, stock.waits),
        f"{ours.ours} in specdial; for each step: off {ours.waits:g}, plain {plain.waits:g}, "
        f"always on {stock.waits:g}",
    )


def _judged(exercise: policies.Exercise, plain: Server, allowed: float) -> Finding:
    name, passed, text = exercise.finding
    gap = measure.largest_gap(plain, exercise.prompts, exercise.outputs)
    text += f"; largest logprob gap from plain's choice: {gap:.2g}"
    return Finding(name, passed and gap <= allowed, text)


def _kinds(plan: Plan, launch: Launch, ids: Tokens) -> list[request_kinds.Kind]:
    """Those that the plain server should answer in the same way."""
    if plan.args.dry_run:  # It has no torch versions of their kernels.
        return []
    kinds = [request_kinds.opted_out()]
    if launch.worker != "v1":  # It lacks overlap scheduling, which counts a token one step late.
        kinds.append(request_kinds.penalised(ids))
    if RELEASES[plan.release].since("1.0.1"):  # Earlier releases ignore a seed.
        kinds.append(request_kinds.seeded())
    return kinds


def _depth_times(
    server: Server, ids: Tokens, depths: list[int], sizes: list[int], effort: Effort
) -> dict[str, Row]:
    rows = {}
    for depth in depths:
        server.set(speculative_batch_schedule=f"{max(sizes)}:{depth}")
        rows[f"depth {depth}" if depth else "off"] = _step_times(server, ids, sizes, effort)
    server.set(speculative_disable_batch_threshold=measure.THRESHOLD)
    return rows


def check(plan: Plan, launch: Launch, servers: Servers) -> Iterator[Finding]:
    args, sizes = plan.args, plan.batch_sizes
    effort = ON_CPU if plan.imitated else ON_GPU
    is_timed = launch.algorithm not in plan.untimed
    stock = None
    if is_timed:
        # Servers that load together misjudge the free memory, which only a large model minds.
        if not (args.in_turn or plan.target):
            servers.start("always on")
            servers.ready("plain")
        always = servers.ready("always on")
        stock = measure.audit(always, measure.prompts(always))
        servers.stop("always on")

    # It starts alone, since it reads what its graphs take from the device's free memory.
    server = servers.ready("switching")
    if not (is_timed or args.in_turn):
        servers.start("plain")
    ids = measure.prompts(server)
    yield startup.worker(server.status(), launch.worker)
    info = server.call("/server_info")
    yield Finding("attention", None, str(info["attention_backend"]))
    yield startup.self_check(server.status(), "--speculative-skip-self-check" in plan.flags.given)
    yield from startup.graph_memory(server.log)
    server.set(speculative_disable_batch_threshold=measure.THRESHOLD)
    ours = measure.audit(server, ids)
    findings, equality, full_depth = policies.threshold(server, ids)
    yield from findings
    depths = sorted(Settings(auto=True).depths(full_depth))
    if not full_depth:
        raise SpecdialError("No step speculated, so there are no depths to check.")
    schedule = plan.schedule or policies.every_depth(depths, plan.running)
    exercises = [equality, policies.schedule(server, ids, schedule)]
    if lack := policies.long_batch_lacks(info, plan.running, len(server.statuses())):
        yield Finding("long batch", None, f"not checked: it needs {lack}")
    else:
        exercises.append(policies.long_batch(server, ids))
    exercises.append(policies.auto(server, ids, effort.auto))
    # Each is served only when it is judged, after the times, so that its crash loses nothing else.
    served: Iterable[request_kinds.Served] = (
        request_kinds.serve(server, ids, kind) for kind in _kinds(plan, launch, ids)
    )
    looks_up = server.status()["lookup"] and not args.dry_run
    looked_up: Iterable[lookups.Served] = (lookups.serve(server, ids) for _ in range(looks_up))

    rows, rates = {}, []
    if args.in_turn:
        if is_timed:
            rows = _depth_times(server, ids, depths, sizes, effort)
            rates = [server.rate(ids, effort.burst) for _ in range(args.pairs)]
        served, looked_up = list(served), list(looked_up)
        servers.stop("switching")
    plain = servers.ready("plain")
    # In half precision the batch size changes rounding, and so which of two close tokens wins.
    allowed = 1e-3 if (plan.flags.value("--dtype") or args.device) in ("float32", "cpu") else 0.3
    for exercise in exercises:
        yield _judged(exercise, plain, allowed)
    if stock is None:
        yield Finding("host waits", not ours.ours, f"{ours.ours} in specdial")
    else:
        yield _host_waits(ours, measure.audit(plain, ids), stock)
        added = (ours.bytes - stock.bytes) / 2**20
        yield Finding("memory", None, f"{added:+.0f} MiB over always on")
        rows = rows or _depth_times(server, ids, depths, sizes, effort)
        rows = {"plain": _step_times(plain, ids, sizes, effort), **rows}
        ratios = []
        for pair in range(args.pairs):
            off = rates[pair] if rates else server.rate(ids, effort.burst)
            ratios.append(off / plain.rate(ids, effort.burst))
        yield Finding(
            "speed",
            None,
            f"off is {statistics.geometric_mean(ratios):.2f}x plain at {measure.CROWD} requests "
            f"({args.pairs} pairs, {'in turn' if args.in_turn else 'alternating'})",
        )
        yield from _table(sizes, rows)
    for each in served:
        yield request_kinds.judge(each, ids, plain, allowed)
    for answers in looked_up:
        yield lookups.judge(answers, ids, plain, allowed)
