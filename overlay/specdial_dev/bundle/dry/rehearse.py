"""The check, with servers that believe they have a GPU. It leaves out what needs a real one."""

import collections
import tempfile
from collections.abc import Iterator

from specdial.tools.gpucheck import command
from specdial.tools.gpucheck.check import Servers, check
from specdial.tools.gpucheck.plan import Launch, Plan
from specdial.tools.gpucheck.report import Finding, Report
from specdial_dev.bundle import DRY_RUN

DEVICE = "Dry run, no GPU"
NEEDS_A_DEVICE = ("reserve", "host waits", "memory", "speed", "step times", "")


def _check(plan: Plan, launch: Launch, servers: Servers) -> Iterator[Finding]:
    with tempfile.NamedTemporaryFile("r", prefix="specdial-kernels-") as kernels:
        servers.variables.update({DRY_RUN: kernels.name, "OMP_NUM_THREADS": "1"})
        findings = check(plan, launch, servers)
        yield from (finding for finding in findings if finding.name not in NEEDS_A_DEVICE)
        built = collections.Counter(line.split()[0] for line in set(kernels))
    text = f"for an H100: {built['nvcc']} with nvcc, {built['Triton']} with Triton"
    yield Finding("compiled", built["nvcc"] > 0 and built["Triton"] > 0, text)


def run(plan: Plan, report: Report) -> int:
    return command.run_plan(plan, DEVICE, report, _check)
