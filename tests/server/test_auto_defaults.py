"""`auto` with no other flag of ours: its depths, its reach, and what it remembers."""

import json
import time

import pytest

from specdial.control.settings import parse_schedule
from support import fleet
from support.forked import ForkedServer
from support.runs import Request, prompts, run

SIZES = "--cuda-graph-bs" if fleet.HAS_V1 else "--cuda-graph-bs-decode"
STATE = "--speculative-auto-state"
LONG = [Request(prompt, 150) for prompt in prompts(2)]


def without_a_depth(tiny, worker, *more, environment=None):
    flags, variables = tiny.flags("plain-overlap" if worker == "overlap" else "plain")
    flags += ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", tiny.draft]
    flags += ["--speculative-disable-batch-threshold", "auto", *more]
    return ForkedServer(flags, {**variables, **(environment or {})})


@pytest.mark.parametrize("worker", fleet.EACH_CLASS)
def test_auto_picks_its_own_depths_and_has_graphs_beyond_48(tiny, worker):
    flags = [SIZES, 2, 48, 64, "--context-length", 80]
    with without_a_depth(tiny, worker, *flags, environment=fleet.GRAPHS) as server:
        server.wait(timeout=300)
        fleet.assert_self_check_passed(server.log)
        graphs = server.probe("graphs")
        assert (graphs.pop(15, [])[:2] == [2, 48]) == bool(fleet.LOOKUP)
        assert graphs == {depth: [2, 48, 64] for depth in (0, 1, 2, 3, 5, 7)}
        assert "auto has graphs for batches up to 64 at depth 1, 64 at depth 2" in server.log
        crowd = [Request(prompt, 12) for prompt in prompts(60, longest=12)]
        result = run(server, crowd, "auto")
        for request, answer in zip(crowd, result.tokens, strict=True):
            tiny.assert_greedy(request.prompt, answer)
        assert any(step["requests"] > 48 and step["on"] and step["graph"] for step in result.steps)
        few = [Request(prompt, 30) for prompt in prompts(2, longest=12)]
        for setting, depth in (("2:7", 7), (8, 3)):  # a threshold keeps SGLang's usual depth
            result = run(server, few, setting)
            assert result.tokens == tiny.greedy(few)
            assert {step["depth"] for step in result.steps} == {depth}


@pytest.mark.full
def test_a_ceiling_that_holds_auto_back_is_named(tiny):
    """A warm-up would speculate, and what auto then expects would depend on the clock."""
    flags = ["--speculative-max-batch-size", 1, "--skip-server-warmup"]
    with tiny.start("overlap", *flags, threshold="auto") as server:
        server.generate([[5, 6]], {"max_new_tokens": 1})  # or 0.5.9 answers no control call
        result = run(server, [Request(prompts(1)[0], 12)] * 2, "auto")
        assert not any(step["on"] for step in result.steps if step["requests"] == 2)
        assert "specdial: auto expects more from depth" in server.log
        assert "speculation ends at 1 requests" in server.status()["held_back"]


def saved(path, after=0):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        if path.exists() and path.read_text().startswith("{\n"):
            content = json.loads(path.read_text())
            if content["servers"][0]["saved"] > after:
                return content
        time.sleep(0.2)
    raise AssertionError("the state was not saved")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_restart_begins_where_the_last_server_left_off(tiny, tmp_path, ranks):
    path = tmp_path / "auto.json"
    path.write_text('{"kind": "specdial auto st')
    flags = [STATE, path, "--skip-server-warmup", "--tp-size", ranks]
    with tiny.start("overlap", *flags, threshold="auto") as server:
        assert "auto starts afresh" in server.log
        assert server.probe("status")["auto_state"].startswith("fresh start: the file is damaged")
        assert server.probe("status")["schedule"] is None
        server.generate([r.prompt for r in LONG], {"max_new_tokens": 150, "ignore_eos": True})
        assert max(size for size, _ in parse_schedule(server.status()["schedule"])) <= 2
        assert saved(path)["format"] == 2
    with tiny.start("overlap", *flags, threshold="auto") as server:
        statuses = server.probe_all("status")
        assert {status["auto_state"] for status in statuses} == {"loaded"}
        assert all(parse_schedule(status["schedule"]) for status in statuses)
        assert server.generate([LONG[0].prompt], {"max_new_tokens": 9})


@pytest.mark.parametrize(
    ("name", "threshold", "reason"),
    [
        ("missing/auto.json", "auto", "missing does not exist"),
        ("", "auto", "is not a file"),
        ("auto.json", None, "needs --speculative-disable-batch-threshold auto"),
    ],
)
def test_a_state_file_that_cannot_work_is_refused(tiny, tmp_path, name, threshold, reason):
    report = tiny.doctor("overlap", STATE, tmp_path / name, threshold=threshold)
    assert reason in str(report["refused"])
