"""A method from another package, with one record and one driver: tests/support/toy."""

import functools
import json

import pytest

from specdial import cli
from specdial.operating.client import RequestError
from specdial.tools.bench import fleet as bench_fleet
from support import HAS_V1, RELEASE, conditions
from support.forked import ForkedServer
from support.runs import ALWAYS, THRESHOLD, Request, prompts, run, wave

with_a_driver = pytest.mark.skipif(HAS_V1, reason="the toy has one for the later workers only")
PARROT = ["--speculative-algorithm", "PARROT"]  # after n-gram's flags, so it takes its place


@with_a_driver
def test_it_is_switched_as_doctor_foresees(tiny):
    report = tiny.doctor("ngram", *PARROT, prepare=conditions.with_toy_method)
    assert (report["worker"], report["draft_upkeep"]) == ("ParrotWorker", "none")
    with tiny.start("ngram", *PARROT, condition="with_toy_method") as server:
        status = server.status()
        for key in ("worker", "draft_upkeep", "off_step"):
            assert status[key] == report[key]
        requests = wave(prompts(5))
        switched = run(server, requests, THRESHOLD)
        assert switched.tokens == tiny.greedy(requests)
        assert switched.modes == [True, False, True]
        assert {step["draft_forwards"] for step in switched.steps if not step["on"]} == {0}
        # Only a parrot has all its drafts accepted from the first step on.
        stutter = Request([5, 6, 7], 25, sampling={"logit_bias": {"9": 100.0}})
        result = run(server, [stutter], ALWAYS)
        assert result.tokens == [[9] * 25]
        assert result.accepted == 20
        with pytest.raises(RequestError, match=r"Depth 2 has no graphs; these have: \[0, 5\]"):
            server.set(speculative_batch_schedule="4:2")


@with_a_driver
def test_doctor_refuses_a_depth_that_it_lacks(tiny):
    report = tiny.doctor("ngram", *PARROT, threshold="2:5,4:2", prepare=conditions.with_toy_method)
    assert "Parrot is either on or off here. Use only the depths 0 and 5" in report["refused"][0]


@with_a_driver
@pytest.mark.full
def test_it_is_benchmarked(tiny, tmp_path, monkeypatch):
    server = functools.partial(ForkedServer, condition="with_toy_method")
    monkeypatch.setattr(bench_fleet, "Server", server)
    (tmp_path / "prompts.txt").write_text("Count to ten\nName three colours")
    files = ["--prompts", tmp_path / "prompts.txt", "--out", tmp_path / "out.json"]
    short = ["--loads", 1, 4, "--pairs", 2, "--seconds", 0.05, "--warm-up", 0, "--tokens", 32]
    ways = ["--variants", "on", "off", "--parts", "sweep"]
    flags, _ = tiny.flags("ngram", threshold=None)
    assert cli.main(["bench", *map(str, [*files, *short, *ways, *flags, *PARROT])]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["variants"]["on"]["algorithm"] == "PARROT"
    speculating = {(row["variant"], row["speculating"]) for row in result["summary"]["rows"]}
    assert speculating == {("on", 1), ("off", 0)}


@pytest.mark.skipif(RELEASE != "0.5.12.post1", reason="the only one that takes it with no driver")
def test_without_a_driver_it_is_refused_by_name(tiny):
    report = tiny.doctor("ngram", *PARROT, prepare=conditions.with_toy_method)
    assert "specdial can switch Parrot only on SGLang 0.5.19, " in report["refused"][0]
