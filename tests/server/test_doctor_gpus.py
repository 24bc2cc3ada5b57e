"""doctor plans for a GPU that is not here. Each case imports SGLang anew, on that GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from specdial.tools.doctor import gpus
from support.forked import in_fork


def doctor(tiny, *more):
    flags, variables = tiny.flags("overlap", "auto")
    command = [sys.executable, "-m", "specdial", "doctor", *map(str, [*flags, *more])]
    variables = {**os.environ, "SPECDIAL_CPU": "", **variables}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "largest"),
    [
        ("H200", 256),
        pytest.param("b200", 512, marks=pytest.mark.full),
        pytest.param("mi355x", 512, marks=pytest.mark.full),
    ],
)
def test_it_plans_for_the_gpu_that_is_named(tiny, name, largest):
    report = json.loads(doctor(tiny, "--json", "--gpu", name))
    gpu = gpus.named(name)
    assert report["gpu"] == {"name": gpu.name, "mebibytes": gpu.mebibytes, "source": "named"}
    assert report["max_running_requests"] == report["graphs"]["batch_sizes"]["0"][-1] == largest


@pytest.mark.full
def test_it_plans_with_amds_own_kernels(tiny, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_AITER", "1")
    assert json.loads(doctor(tiny, "--json", "--gpu", "mi300x"))["ok"]


@pytest.mark.full
def test_sglang_takes_an_amd_gpu_for_one():
    code = "from specdial.tools.doctor import gpus; gpus.pretend('mi355x'); "
    code += "from sglang.srt.utils import is_cuda, is_gfx95_supported, is_hip; "
    code += "print(is_cuda(), is_hip(), is_gfx95_supported())"
    answers = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert answers[-3:] == ["False", "True", "True"]


@pytest.mark.full
@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has a GPU")
@pytest.mark.parametrize("device", [[], ["--device", "cuda"]], ids=["none", "cuda"])
def test_it_says_which_gpu_it_assumed(tiny, device):
    text = doctor(tiny, *device)
    assert "NVIDIA H100 80GB HBM3 with 80 GiB, assumed, since this machine has no GPU" in text
    assert "at most 256 at once" in text


@pytest.mark.parametrize("spelling", [["--device", "cpu"], ["--device=cpu"]])
def test_a_gpu_and_another_device_contradict_each_other(tiny, spelling):
    status, text = in_fork(["doctor", "--gpu", "h200", "--model-path", tiny.target, *spelling])
    assert status != 0
    assert "--gpu h200 contradicts --device cpu" in text


def test_a_server_on_the_cpu_is_given_no_gpu(tiny):
    assert tiny.doctor("overlap")["gpu"] is None
