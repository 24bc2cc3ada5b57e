"""Shows each running server's mode, its reason, and the time that it has saved.

A router's URL stands for all its workers. It exits with 1 if any server gave no status.
"""

import argparse
import sys
import time
from collections.abc import Iterator

from specdial import tables
from specdial.operating import replicas, values
from specdial.operating.replicas import Answer, Replica, Servers, one_line
from specdial.operating.values import Status
from specdial.tables import Column

COLUMNS = (
    Column("Server", "left"),
    Column("Rank"),
    Column("Setting", "left"),
    Column("Mode", "left"),
    Column("Accept"),
    Column("Lookup"),
    Column("Gain"),
    Column("Decoding"),
    Column("Saved: plain"),
    Column("always-on"),
    Column("Reason", "left"),
)
SAVED = ("seconds_saved_over_plain", "seconds_saved_over_always_on")
NOT_SAVED = "not saved"  # how `auto_state` begins while saves fail
CLEAR = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replicas.add_arguments(parser)
    parser.add_argument("--watch", action="store_true", help="ask again and again, until Ctrl-C")
    parser.add_argument(
        "--interval",
        type=replicas.seconds_argument,
        default=2,
        help="seconds between two rounds of --watch (default 2)",
    )


def _number(status: Status, field: str) -> float | None:
    """A server with an earlier specdial lacks some fields."""
    value = status.get(field)
    return value if isinstance(value, int | float) else None


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if abs(seconds) < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if abs(seconds) < 7200 else f"{seconds / 3600:.1f} h"


def _cells(status: Status) -> list[str | None]:
    depth, gain = _number(status, "depth"), _number(status, "estimated_gain")
    verified, accepted = _number(status, "verified_requests"), _number(status, "accepted_tokens")
    looked_up = _number(status, "lookup_accepted_tokens") or 0
    mode: str | None = f"depth {depth}" if depth else "off"
    reason = one_line(status.get("reason"))
    if status.get("requests") == 0:  # The setting in force has had no step.
        mode = None
    if status.get("idle"):
        if mode:
            reason = f"its last step was {'at ' if depth else ''}{mode}: {reason}"
        mode, gain = "idle", None
    return [
        one_line(values.describe(status)),
        mode,
        f"{1 + (accepted or 0) / verified:.2f}" if verified else None,
        f"{looked_up / accepted:.0%}" if status.get("lookup") and accepted else None,
        None if gain is None else f"{gain:.2f}x",
        *(_duration(_number(status, field)) for field in ("decode_seconds", *SAVED)),
        reason,
    ]


def _rows(answers: list[Answer]) -> Iterator[tables.Cells]:
    for answer in answers:
        if not answer.ranks:
            yield [answer.url, None, None, "no status", *[None] * (len(COLUMNS) - 4)]
        for rank, status in enumerate(answer.ranks):
            yield [answer.url, rank, *_cells(status)]


def _notes(answer: Answer) -> Iterator[str]:
    if answer.prefill:
        yield "a prefill server, which never switches"
        return
    for status in answer.ranks:
        if status.get("self_check", "passed") != "passed":
            yield f"self-check: {status['self_check']}"
        if held_back := status.get("held_back"):
            yield held_back
        if str(status.get("auto_state")).startswith(NOT_SAVED):
            yield f"auto's state is {status['auto_state']}"
        if _number(status, "decode_seconds") and None in map(status.get, SAVED):
            yield (
                "gain and time saved over a mode are estimated once that mode has run, under auto "
                "or --enable-metrics"
            )


def report(answers: list[Answer]) -> list[str]:
    notes = [
        f"{answer.url}: {one_line(note)}"
        for answer in answers
        for note in dict.fromkeys(map(str, _notes(answer)))
    ]
    return [*tables.table(COLUMNS, _rows(answers)), *notes]


def _show(servers: Servers, args: argparse.Namespace) -> int:
    answers = servers.ask(Replica.status)
    lines = [replicas.as_json(answers)] if args.json else report(answers)
    if args.watch and not args.json:
        lines.insert(0, (CLEAR if sys.stdout.isatty() else "\n") + time.strftime("%F %T"))
    print(*lines, sep="\n", flush=True)
    for line in replicas.failures(answers):
        print(line, file=sys.stderr)
    return 0 if replicas.went_well(answers) else 1


def run(args: argparse.Namespace) -> int:
    servers = Servers(args)
    try:
        while args.watch:
            _show(servers, args)
            time.sleep(args.interval)
        return _show(servers, args)
    except BrokenPipeError:  # as after `| head`
        sys.stdout = None  # or Python flushes it again as it exits
        return 141
