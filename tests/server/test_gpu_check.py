"""scripts/gpu-check, on the CPU with imitated graphs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from specdial.gpucheck.audit import Waits
from specdial.runtime.fill import mismatch
from support import RELEASE

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"


# By default on 0.5.23, whose run has time to spare.
@(pytest.mark.server if RELEASE == "0.5.23" else pytest.mark.full)
def test_the_report_passes_on_the_cpu():
    command = [SCRIPT, "--device", "cpu", "--pairs", "2"]
    variables = {**os.environ, "PYTHON": sys.executable}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "CPU, imitated graphs" in done.stdout
    passed = re.findall(r"ok +(\w+)", done.stdout)
    assert passed == ["counters", "draft", "graphs", "equality", "host"]
    assert re.search(r"MiB over always on\n.* off is \d\.\d\dx plain", done.stdout)


@pytest.mark.once
def test_the_audit_tells_whose_code_waits():
    values = torch.ones(4, 4)
    with Waits("cpu") as waits:
        values.sum().item()
        values[values > 0]
        assert (waits.total, waits.ours) == (2, 0)
        mismatch(values, values * 2)
    assert waits.ours > 0
