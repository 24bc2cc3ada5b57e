"""Checks specdial on this machine's GPU. Any other flags go to the servers."""

import argparse
import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from specdial.catalog import features
from specdial.catalog.supported import RELEASES
from specdial.errors import SpecdialError
from specdial.operating.client import cause
from specdial.patching.tree import Tree
from specdial.tools.gpucheck import lookups
from specdial.tools.gpucheck.check import Servers, check
from specdial.tools.gpucheck.plan import BLOCKS, DEFAULT, METHODS, Launch, Plan
from specdial.tools.gpucheck.report import Finding, Report

TAKES_SERVER_FLAGS = True

Check = Callable[[Plan, Launch, Servers], Iterator[Finding]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", help="the model to serve (default: a random one, with no download)")
    add("--draft", help="an EAGLE-3 draft; leave it out if the target holds its own (MTP)")
    add("--shape", choices=("tiny", "llama-8b"), help="the random model's size (default: tiny)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu imitates the graphs")
    add("--backend", nargs="+", help=f"attention backends (default: {DEFAULT} flashinfer triton)")
    add("--worker", nargs="+", choices=("v1", "v2"), help="SGLang's workers (default: all)")
    add("--in-turn", action="store_true", help="run one server at a time, to save memory")
    add("--pairs", type=int, default=10, help="bursts to time on each server (default: 10)")
    sizes = "the batch sizes at which steps are timed (default: 1 4 16)"
    add("--batch-sizes", nargs="+", type=int, default=[1, 4, 16], metavar="N", help=sizes)
    add("--report", type=Path, metavar="FILE", help="also write the report here")
    # The bundle changes these.
    parser.set_defaults(launcher="specdial.tools.gpucheck.audit", dry_run=False, also=())


def device_name(device: str) -> str:
    try:
        import torch
    except ImportError:
        raise SpecdialError("This Python has no torch. Use the one that runs SGLang.") from None
    if device == "cpu":
        return "CPU, imitated graphs"
    if not torch.cuda.is_available():
        raise SpecdialError("torch sees no GPU. Use a machine with one, or pass --device cpu.")
    return torch.cuda.get_device_name()


def patched_release() -> str:
    tree = Tree.of_python()
    record = tree.record()
    if record is None:
        raise SpecdialError(f"{tree.root} is not patched. Run `specdial apply-patches`.")
    return record.release


def _title(plan: Plan, launch: Launch) -> str:
    shape = None if launch.algorithm in BLOCKS else plan.args.shape
    model = plan.target or f"random {shape or 'tiny'} model"
    parts = [model, METHODS.get(launch.algorithm, launch.algorithm), f"{launch.backend} attention"]
    if launch.worker:
        parts.append(f"worker {launch.worker}")
    if plan.ranks > 1:
        parts.append(f"{plan.ranks} ranks")
    return ", ".join(parts)


def _findings(
    plan: Plan, launch: Launch, servers: Servers, how: Check
) -> Generator[Finding, None, None]:
    with servers:
        try:
            yield from how(plan, launch, servers)
        except (SpecdialError, OSError) as error:
            yield Finding("serving", False, f"{cause(error)}{servers.last_words()}")


def run_plan(plan: Plan, device: str, report: Report, how: Check = check) -> int:
    started = time.monotonic()
    for note in plan.notes:
        report.say(note)
    with tempfile.TemporaryDirectory(prefix="specdial-check-") as folder:

        @functools.cache
        def pair(algorithm: str) -> tuple[object, object]:
            if plan.target:
                return plan.target, plan.draft
            from specdial.tools.gpucheck import models

            size = models.SIZES[plan.args.shape or "tiny"]
            return models.write(Path(folder, algorithm), size, algorithm)

        checked = set()
        for launch in plan.launches:
            if launch in checked:
                report.say(f"{device}, {_title(plan, launch)}: checked above.")
                continue
            report.say(f"{device}, {_title(plan, launch)}: starting ...")
            servers = Servers(plan, launch, *pair(launch.algorithm))
            with contextlib.closing(_findings(plan, launch, servers, how)) as findings:
                for finding in findings:
                    report.add(finding)
                    if finding.name == "attention":  # the default may be one of those to come
                        checked.add(launch._replace(backend=finding.text))
    if not plan.imitated and features.LOOKUP not in RELEASES[plan.release].lacking:
        report.add(lookups.kernel_time(plan.args.device))  # last, since it keeps some of the device
    outcome = f"{report.failures} failed" if report.failures else "All passed"
    report.say(f"{outcome}, in {time.monotonic() - started:.0f} s.")
    return 1 if report.failures else 0


def run(args: argparse.Namespace) -> int:
    device = device_name(args.device)
    return run_plan(Plan(args, patched_release()), device, Report(args.report))
