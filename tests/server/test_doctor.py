"""specdial doctor must foresee what the server then does."""

import json
import re
import subprocess
import sys

import pytest

from specdial.tools.doctor import text
from specdial.tools.gpucheck import tiny as tiny_files
from support import HAS_V1, RELEASE, fleet, since, trees

THRESHOLD = "--speculative-disable-batch-threshold"
NEEDS_LOOKUP = pytest.mark.skipif(not since("1.0.1"), reason="lookup needs 1.0.1")


def test_it_agrees_with_the_server(tiny, worker, server):
    report, status = tiny.doctor(worker), server.status()
    assert report["refused"] == []
    assert (report["sglang"], report["patches"]) == (str(trees.INSTALLED), "applied")
    for key in ("release", "method", "worker", "draft_upkeep", "draft_upkeep_reason", "off_step"):
        assert report[key] == status[key]
    assert report["lookup"]["on"] == status["lookup"]
    assert report["worker_reason"] in server.log
    loses_overlap = "overlap scheduling stays off" in report["costs_while_off"]
    assert loses_overlap == (fleet.worker_class(worker) == "EAGLEWorker")


def test_it_foresees_the_fallback(tiny):
    flags = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", tiny.target]
    variables = {"SPECDIAL_OFF_STEP": "verify"}
    report = tiny.doctor("chain", *flags, "--enable-hierarchical-cache", environment=variables)
    assert report["draft_upkeep"] == "extend"
    assert "copied elsewhere" in report["draft_upkeep_reason"]
    verifies = any("slower verify pass" in cost for cost in report["costs_while_off"])
    assert verifies == (report["off_step"] == "verify") == (not HAS_V1)


@pytest.mark.parametrize(
    ("worker", "threshold", "flags", "reason"),
    [
        ("chain", 8, [], "only auto turns it on"),
        pytest.param("tree", "auto", [], "needs a chain", marks=pytest.mark.full),
        pytest.param(
            "chain",
            "auto",
            ["--speculative-lookup", "off"],
            "--speculative-lookup is off",
            marks=[pytest.mark.full, NEEDS_LOOKUP],
        ),
    ],
)
def test_it_says_why_lookup_is_off(tiny, worker, threshold, flags, reason):
    report = tiny.doctor(worker, *flags, threshold=threshold)
    assert (report["lookup"]["on"], report["lookup"]["table_bytes"]) == (False, 0)
    if not since("1.0.1"):
        reason = "does not support lookup on this SGLang (it does on 1.0.1)"
    assert reason in " ".join(text.of(report, True).split())


@NEEDS_LOOKUP
def test_it_shows_lookups_depths_and_table(tiny):
    report = tiny.doctor("chain", threshold="auto")
    lookup = report["lookup"]
    assert (lookup["on"], lookup["reason"], lookup["wide_depths"]) == (True, None, [7, 15])
    assert lookup["table_bytes"] >= 4 * lookup["requests"] * lookup["tokens"] > 0
    assert re.search(r"to depth 7 or 15\s+its table takes [\d.]+ MiB", text.of(report, True))


@NEEDS_LOOKUP
def test_a_launch_with_no_method_is_lookup_alone_and_not_ngram(tiny):
    report = tiny.doctor("lookup", threshold="auto")
    assert (report["method"], report["lookup"]["on"]) == ("LOOKUP", True)
    assert "lookup alone" in text.of(report, True)
    assert not re.search("n-?gram", text.of(report, True), re.I)


def test_a_kv_cache_of_another_type_keeps_the_fill(tiny):
    report = tiny.doctor("chain", "--kv-cache-dtype", "bfloat16")
    assert (report["draft_upkeep"], report["off_step"]) == ("fill", "decode")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([THRESHOLD, "-3"], "whole number"),
        (["--speculative-disable-batch-treshold", "3"], "unrecognized arguments"),
        (["--speculative-draft-model-path", "/no/such/draft"], "/no/such/draft"),
        pytest.param(
            ["--speculative-adaptive"],
            "cannot switch under --speculative-adaptive",
            marks=pytest.mark.skipif(RELEASE == "0.5.9", reason="no such flag"),
        ),
    ],
)
def test_it_says_what_would_be_refused(tiny, flags, reason):
    (refusal,) = tiny.doctor("chain", *flags)["refused"]
    assert reason in refusal


def test_a_draft_without_weights_is_refused(tiny, tmp_path):
    (tiny_files.write_draft(tmp_path) / "model.safetensors").unlink()
    (refusal,) = tiny.doctor("chain", "--speculative-draft-model-path", tmp_path)["refused"]
    assert "holds no weights" in refusal


def test_it_suggests_only_flags_that_it_has(tmp_path, monkeypatch):
    version = trees.pristine(tmp_path) / "_version.py"
    version.write_text("__version__ = '0.4.0'\n")
    with version.with_name("srt").joinpath("server_args.py").open("a") as file:
        file.write("# edited\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-m", "specdial", "doctor", "--json"]
    (reason,) = json.loads(subprocess.run(command, capture_output=True).stdout)["refused"]
    assert re.findall(r"`[^`]*`|--[\w-]+", reason) == ["`specdial apply-patches --allow-untested`"]


def test_it_reports_the_sglang_that_is_really_imported(tmp_path, monkeypatch):
    shadow = trees.pristine(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = subprocess.run(
        [sys.executable, "-m", "specdial", "doctor"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert str(shadow) in done.stdout
    assert "not applied. Run `specdial apply-patches`" in done.stdout
