"""Checks the switch on this machine's GPU. Any other flags go to the servers."""

import argparse
import contextlib
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from specdial.errors import SpecdialError
from specdial.gpucheck import measure
from specdial.harness.client import greedy
from specdial.harness.server import CPU_ENVIRONMENT, Server

TAKES_SERVER_FLAGS = True
# A small KV pool lets two servers share the device.
SMALL = ("--max-total-tokens", 8192, "--max-running-requests", measure.CROWD, "--sleep-on-idle")
CHAIN = (
    *("--speculative-algorithm", "EAGLE3", "--speculative-num-steps", 3),
    *("--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", 4),
)


class Finding(NamedTuple):
    name: str
    passed: bool | None  # None for a figure that is only reported
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", help="default: a tiny random model and its draft, with no download")
    add("--draft", help="leave it out if the target holds its own (MTP)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu imitates the graphs")
    add("--backend", nargs="+", help="attention backends (default: flashinfer triton)")
    add("--in-turn", action="store_true", help="for a model that does not fit twice")
    add("--pairs", type=int, default=10, help="bursts to time on each server (default: 10)")


def _split(flags: list[str]) -> tuple[list[str], list[str]]:
    """Flags for every server, and those for the speculating ones."""
    parts: tuple[list[str], list[str]] = ([], [])
    speculative = False
    for word in flags:
        if word.startswith("--"):
            speculative = word.startswith("--speculative-")
        parts[speculative].append(word)
    return parts


@contextlib.contextmanager
def _serving(args: argparse.Namespace, flags: list[object]) -> Iterator[Server]:
    variables = {**CPU_ENVIRONMENT, "SPECDIAL_CPU_GRAPHS": "1"} if args.device == "cpu" else {}
    if "--disable-overlap-schedule" not in flags:
        variables["SGLANG_ENABLE_SPEC_V2"] = "True"
    with Server(flags, variables, (sys.executable, "-m", "specdial.gpucheck.audit")) as server:
        server.wait(timeout=3600)
        yield server


def _switching(server: Server, ids: list[list[int]]) -> tuple[list[list[int]], list[Finding]]:
    before = server.status()
    outputs = measure.wave(server, ids)
    after = server.status()
    added = {key: after[key] - before[key] for key in after if type(after[key]) is int}
    server.flush_cache()
    start = server.status()
    server.generate(ids, greedy(8))
    passes = server.status()["draft_forwards"] - start["draft_forwards"]
    fills = after["draft_upkeep"] == "fill"
    counters = "{switches} switches, {speculative_steps} steps on, {plain_steps} off".format(
        **added
    )
    upkeep = "the fill" if fills else f"kept warm, because {after['draft_upkeep_reason']}"
    return outputs, [
        Finding("worker", None, "{worker} of SGLang {release}".format(**after)),
        Finding("counters", added["switches"] >= 2 and added["accepted_tokens"] > 0, counters),
        Finding("draft", not passes if fills else None, f"{passes} passes while off ({upkeep})"),
        Finding(
            "graphs",
            added["plain_graph_steps"] == added["plain_steps"] > 0,
            "{plain_graph_steps} of {plain_steps} off steps replayed one".format(**added),
        ),
    ]


def _check(
    args: argparse.Namespace, plain_flags: list[object], spec: list[object]
) -> list[Finding]:
    with _serving(args, [*plain_flags, *spec]) as always:
        ids = measure.prompts(always)
        stock = measure.audit(always, ids)
    threshold = ["--speculative-disable-batch-threshold", measure.THRESHOLD]
    tokens, rates = 8 if args.device == "cpu" else 128, []
    with contextlib.ExitStack() as running:
        server = running.enter_context(_serving(args, [*plain_flags, *spec, *threshold]))
        ours = measure.audit(server, ids)
        outputs, findings = _switching(server, ids)
        if args.in_turn:
            rates = [server.rate(ids, tokens) for _ in range(args.pairs)]
            running.close()
        plain = running.enter_context(_serving(args, plain_flags))
        base, gap = measure.audit(plain, ids), measure.largest_gap(plain, ids, outputs)
        ratios = []
        for pair in range(args.pairs):
            off = rates[pair] if rates else server.rate(ids, tokens)
            ratios.append(off / plain.rate(ids, tokens))

    # In half precision the batch size changes rounding, and so which of two close tokens wins.
    allowed = 1e-3 if "float32" in plain_flags else 0.3
    order = "in turn" if args.in_turn else "alternating"
    return [
        *findings,
        Finding("equality", gap <= allowed, f"largest logprob gap from plain's choice: {gap:.2g}"),
        Finding(
            "host waits",
            not ours.ours and ours.waits <= max(base.waits, stock.waits),
            f"{ours.ours} in specdial; for each step: off {ours.waits:g}, plain {base.waits:g}, "
            f"always on {stock.waits:g}",
        ),
        Finding("memory", None, f"{(ours.bytes - stock.bytes) / 2**20:+.0f} MiB over always on"),
        Finding(
            "speed",
            None,
            f"off is {statistics.geometric_mean(ratios):.2f}x plain at {measure.CROWD} requests "
            f"({args.pairs} pairs, {order})",
        ),
    ]


def _device_name(device: str) -> str:
    try:
        import torch
    except ImportError:
        raise SpecdialError("This Python has no torch. Use the one that runs SGLang.") from None
    if device == "cpu":
        return "CPU, imitated graphs"
    if not torch.cuda.is_available():
        raise SpecdialError("torch sees no GPU. Use a machine with one, or pass --device cpu.")
    return torch.cuda.get_device_name()


def run(args: argparse.Namespace) -> int:
    if args.pairs < 1 or (args.draft and not args.target):
        raise SpecdialError("--pairs must be 1 or more, and --draft needs its --target.")
    name, passed = _device_name(args.device), True
    shared, speculative = _split(args.server_flags)
    on_cpu = args.device == "cpu"
    with tempfile.TemporaryDirectory(prefix="specdial-check-") as folder:
        base: list[object] = [*SMALL, "--device", args.device, *["--dtype", "float32"] * on_cpu]
        if not args.target:
            from specdial.harness import tiny

            args.target = tiny.write_target(Path(folder, "target"))
            args.draft = tiny.write_draft(Path(folder, "draft"))
            base += ["--context-length", 256]
        draft = ["--speculative-draft-model-path", args.draft] if args.draft else []
        for backend in args.backend or ([None] if on_cpu else ["flashinfer", "triton"]):
            print(
                f"{name}, {backend or 'its own attention'}: starting three servers ...", flush=True
            )
            flags = [*base, "--model-path", args.target, *shared]
            flags += ["--attention-backend", backend] if backend else []
            try:
                findings = _check(args, flags, [*CHAIN, *draft, *speculative])
            except (SpecdialError, OSError) as error:
                findings = [Finding("serving", False, str(error))]
            for finding in findings:
                verdict = {True: "ok", False: "FAIL", None: ""}[finding.passed]
                print(f"  {verdict:5} {finding.name:11} {finding.text}", flush=True)
                passed &= finding.passed is not False
    return 0 if passed else 1
