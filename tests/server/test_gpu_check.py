"""gpu-check, on the CPU with imitated graphs."""

import os
import re
import subprocess
import sys

import pytest
import torch

from specdial import cli
from specdial.runtime.upkeep.fill import mismatch
from specdial.tools.gpucheck import check, lookups
from specdial.tools.gpucheck import models as random_models
from specdial.tools.gpucheck.audit import Waits
from specdial.tools.gpucheck.command import run_plan
from specdial.tools.gpucheck.plan import Plan
from specdial.tools.gpucheck.report import Report
from specdial_dev.bundle import command as bundle
from support import HAS_V1, RELEASE, REPO, fleet, gemma
from support.forked import ForkedServer
from support.reports import CHECKS, assert_whole, launches, passed
from support.runs import Request, prompts, run

QUICK = ["--device", "cpu", "--pairs", "1", "--batch-sizes", "1", "4"]
UNNOTICED = pytest.mark.xfail(
    reason="gpu-check misses a penalty that is wrong only within one verify",
    raises=AssertionError,
    strict=True,
)


@pytest.fixture
def gpu_check(monkeypatch, capsys):
    """The command, with servers that are forked and so start sooner."""

    def run(*flags, fault=None, status=0):
        def fork(flags, variables, _launcher):
            return ForkedServer(flags, variables, fault, "audited")

        monkeypatch.setattr(check, "Server", fork)
        ended = cli.main(["gpu-check", *QUICK, *map(str, flags)])
        output = capsys.readouterr()
        assert ended == status, output.out + output.err
        return output.out

    return run


@pytest.mark.full
def test_the_report_passes_on_the_cpu(tmp_path):
    command = [REPO / "scripts" / "gpu-check", *QUICK, "--speculative-algorithm", "EAGLE3"]
    command += ["--report", tmp_path / "report"]
    variables = {**os.environ, "PYTHON": sys.executable}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "report").read_text() == done.stdout
    reports = launches(done.stdout)
    assert len(reports) == 1 + HAS_V1
    for title, report in reports.items():
        assert title.startswith("CPU, imitated graphs, random tiny model, EAGLE-3, default")
        assert_whole(report)
        assert "(its cache is written without running it)" in report


def test_a_target_with_no_draft_is_checked_with_mtp_on_each_worker(gpu_check, tmp_path):
    size = random_models.SIZES["tiny"]._replace(layers=2)
    target = random_models.write_mtp(tmp_path / "target", size)
    reports = launches(gpu_check("--target", target))
    workers = [", worker v1", ", worker v2"] if HAS_V1 else [""]
    assert list(reports) == [
        f"CPU, imitated graphs, {target}, MTP, default attention{worker}" for worker in workers
    ]
    for report in reports.values():
        assert_whole(report)
        assert ("worker" in passed(report)) == HAS_V1


@pytest.mark.full
@pytest.mark.once
def test_the_tiny_model_can_be_split_over_eight_ranks(tmp_path):
    """The checks themselves are those of two ranks."""
    models = fleet.Models(*random_models.write(tmp_path, random_models.SIZES["tiny"], "EAGLE3"))
    requests = [Request(prompt, 6) for prompt in prompts(1)]
    flags = ["--tp-size", 8, "--skip-server-warmup", fleet.SKIP_SELF_CHECK]
    with models.start() as plain:
        expected = run(plain, requests).tokens
    with models.start("overlap", *flags) as server:
        for threshold in (0, 1):
            result = run(server, requests, threshold)
            assert (result.tokens, result.modes) == (expected, [bool(threshold)])


@pytest.mark.full
@pytest.mark.once
def test_two_ranks_are_checked_in_turn(gpu_check):
    flags = ["--tp-size", 2, "--speculative-algorithm", "EAGLE3", "--in-turn"]
    ((title, report),) = launches(gpu_check(*flags)).items()
    assert title.endswith("2 ranks")
    assert_whole(report)
    assert "in turn" in report


@pytest.mark.full
@pytest.mark.once
@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "DSPARK"])
def test_other_methods_run_the_users_schedule(gpu_check, algorithm):
    output = gpu_check(
        "--speculative-algorithm", algorithm, "--speculative-batch-schedule", "1:3,3:1"
    )
    assert set(CHECKS) <= set(passed(output))
    assert "1:3,3:1 ran" in output


@pytest.mark.full
@pytest.mark.once
def test_a_gemma_assistant_is_checked(gpu_check, tmp_path):
    models = gemma.Models(tmp_path, max_position_embeddings=768)  # room for the long batch
    flags = ["--target", models.target, "--draft", models.draft, "--speculative-algorithm", "NEXTN"]
    assert set(CHECKS) <= set(passed(gpu_check(*flags)))


@pytest.mark.full
@pytest.mark.once
@pytest.mark.parametrize("fault", [None, pytest.param("penalties_of_the_root", marks=UNNOTICED)])
def test_the_bundles_second_launch_checks_dflashs_answers(fault, monkeypatch, capsys):
    def fork(flags, variables, _launcher):
        return ForkedServer(flags, variables, fault, "audited")

    monkeypatch.setattr(check, "Server", fork)
    plan = Plan(bundle.parse(QUICK), RELEASE)
    plan.launches = plan.launches[-1:]
    status = run_plan(plan, "CPU", Report(None))
    ((title, report),) = launches(capsys.readouterr().out).items()
    assert title == "CPU, random tiny model, DFlash, default attention"
    assert {*CHECKS, "host waits"} <= set(passed(report)), report
    assert "step times" not in report
    assert ("penalties" in passed(report)) == (fault is None) == (status == 0), report


@pytest.mark.full
@pytest.mark.once
def test_a_broken_off_step_fails_the_check(gpu_check):
    flags = ["--speculative-algorithm", "EAGLE3", "--speculative-skip-self-check"]
    output = gpu_check(*flags, fault="off_step_in_verify_graph", status=1)
    assert "skipped, as asked" in output
    assert "FAIL" in output
    assert "graphs" not in passed(output)


@pytest.mark.once
def test_the_audit_tells_whose_code_waits():
    values = torch.ones(4, 4)
    with Waits("cpu") as waits:
        values.sum().item()
        values[values > 0]
        assert (waits.total, waits.ours) == (2, 0)
        mismatch(values, values * 2)
    assert waits.ours > 0


@pytest.mark.once
def test_lookups_kernel_is_timed():
    finding = lookups.kernel_time("cpu", requests=2, tokens=64)
    assert re.fullmatch(r"\d+\.\d\d ms a step, for 2 texts of 64 tokens", finding.text)
