"""`specdial bench` on real servers with tiny models. No test here depends on a speed."""

import json
import os
import re
import signal
import threading

import pytest

from specdial import cli
from specdial.tools.bench import fleet as bench_fleet
from specdial.tools.bench import rounds, traffic
from support import RELEASE, gemma, since
from support.figures import seconds_in_the_savings
from support.forked import KEY, ForkedServer

PROMPTS = ["Count to ten", "Name three colours", "What is the sea?"]
if RELEASE == "0.5.9":  # it ignores the cache salt, so a burst must not repeat a prompt
    PROMPTS.append("Spell a long word")
SHORT = ["--loads", 1, 4, "--pairs", 2, "--answers", 1, "--trace-seconds", 0.1, "--warm-up", 0]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    def run(*arguments):
        (tmp_path / "p.txt").write_text("\n".join(PROMPTS))
        out = tmp_path / "out.json"
        files = ["--prompts", tmp_path / "p.txt", "--out", out, "--tokens", 12]
        status = cli.main(["bench", *map(str, [*files, *SHORT, *arguments])])
        return status, json.loads(out.read_text()) if out.exists() else None

    monkeypatch.setattr(bench_fleet, "Server", ForkedServer)
    return run


def rows(result):
    return {(row["part"], row["load"], row["variant"]): row for row in result["summary"]["rows"]}


def test_each_variant_is_what_its_name_says(tiny, bench, tmp_path, capsys):
    flags, _ = tiny.flags("chain", threshold=2)
    names = ["--variants", "plain", "always", "threshold", "off"]
    status, result = bench(*flags, *names, "--parts", "sweep", "trace", "hover", "resume")
    assert (status, result["format"], result["complete"]) == (0, 2, True)
    found = rows(result)
    assert found["sweep", 1, "threshold"]["speculating"] == 1
    assert found["sweep", 4, "threshold"]["speculating"] < 1
    assert found["sweep", 1, "off"]["speculating"] == 0
    assert found["sweep", 4, "plain"]["accept_length"] is None
    assert 1 < found["sweep", 4, "always"]["accept_length"] <= 4
    assert found["hover", 3, "threshold"]["switches"] >= 2
    for burst in (each for each in result["bursts"] if each["part"] == "sweep"):
        assert len(burst["ttft_ms"]) == len(burst["latency_ms"]) == burst["load"]
        assert burst["cached_tokens"] == 0
    assert result["variants"]["plain"]["host_mib"] > 0
    out, err = capsys.readouterr()
    assert "Not enough evidence: an interval needs 3 pairs" in out
    assert "Run the same command, for about " in out
    assert result["summary"]["rerun_seconds"] > result["seconds"]
    steps = 3 + len(result["bursts"]) + 1  # with the starts and the resume
    assert err.startswith(f"[0/{steps}, ")
    assert set(re.findall(r"^\[\d+/(\d+), ", err, re.M)) == {str(steps)}
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert not any(prompt in json.dumps(result) for prompt in PROMPTS)
    if len(result["groups"]) > 1:
        pytest.skip("all else passed, but the servers for the resume did not fit at once")
    ours, always = result["resume"]["on_cached_prefix"]
    assert ours == always > 1


@pytest.mark.full
@pytest.mark.skipif(not since("1.0.1"), reason="lookup needs 1.0.1")
def test_a_launch_with_no_method_is_measured_with_lookup_alone(tiny, bench, capsys):
    flags, _ = tiny.flags("lookup", threshold=2)
    names = ["--variants", "plain", "always", "--parts", "sweep"]
    status, result = bench(*flags, *names, "--tokens", 100, "--ignore-eos")
    assert (status, result["variants"]["on"]["algorithm"]) == (0, "LOOKUP")
    plain, on = (rows(result)["sweep", 4, name] for name in ("plain", "on"))
    assert (plain["accept_length"], plain.get("lookup_share")) == (None, None)
    assert (on["speculating"], on["lookup_share"]) == (1, 1)
    assert "on over plain" in capsys.readouterr().out


def test_a_running_server_gets_its_setting_back_after_a_signal(tiny, bench, monkeypatch, capsys):
    server, stock = tiny.shared("overlap"), rounds.Rounds.burst

    def burst(self, target, part, load, index):
        if index:
            os.kill(os.getpid(), signal.SIGTERM)
        return stock(self, target, part, load, index)

    assert bench("--url", server.url, "--admin-api-key", "wrong") == (1, None)
    assert "--admin-api-key" in capsys.readouterr().err
    monkeypatch.setattr(rounds.Rounds, "burst", burst)
    threshold = server.status()["threshold"]
    server.set(speculative_batch_schedule="2:3,3:1")
    before = server.probe("call", seconds_in_the_savings)
    try:
        status, result = bench("--url", server.url, "--admin-api-key", KEY)
        assert server.status()["schedule"] == "2:3,3:1"
        assert server.probe("call", seconds_in_the_savings) == pytest.approx(before)
        assert not server.call("/server_info")["internal_states"][0]["specdial_benched"]
    finally:
        server.set(speculative_disable_batch_threshold=threshold)
    assert (status, result["complete"]) == (130, False)
    found = rows(result)
    assert [found["sweep", 4, name]["speculating"] for name in ("off", "on")] == [0, 1]
    assert result["settings"]["own"]["flags"] == "--speculative-batch-schedule 2:3,3:1"
    assert found["sweep", 1, "threshold"]["speculating"] == 1
    assert found["sweep", 4, "threshold"]["speculating"] < 1
    assert {row["pairs"] for row in result["summary"]["ratios"]} == {1}
    assert KEY not in json.dumps(result)
    assert "cut short" in capsys.readouterr().out


@pytest.mark.full
def test_side_by_side_the_servers_run_at_once_on_their_own_clocks(tiny, bench, monkeypatch):
    stock, meeting, clocked = rounds.Rounds.burst, threading.Barrier(2, timeout=120), []

    def burst(self, target, *place):
        meeting.wait()
        before = target.clock()
        figures = stock(self, target, *place)
        clocked.append(target.clock is not traffic.now and 0 < before < target.clock())
        return figures

    monkeypatch.setattr(rounds.Rounds, "burst", burst)
    flags, _ = tiny.flags("chain", threshold=2)
    options = ["--side-by-side", "--variants", "off", "on", "--parts", "sweep", "trace"]
    status, result = bench(*flags, "--device", "cpu", *options)
    assert (status, clocked) == (0, [True] * 12)
    assert [rows(result)["sweep", 4, name]["speculating"] for name in ("off", "on")] == [0, 1]


@pytest.mark.full
def test_arrivals_cached_prompts_and_the_timeline_on_a_running_server(tiny, bench, tmp_path):
    server = tiny.shared("overlap")
    turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Count"}]
    rows_ = [{"messages": turns, "temperature": 0.7, "max_tokens": 5}, {"prompt": PROMPTS[1]}]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows_)))
    (tmp_path / "a.csv").write_text("timestamp_ms,input_length,output_length\n0,70,9\n9,30,1\n")
    loads = ["--rate", 9, "--arrivals", tmp_path / "a.csv", "--arrival-seconds", 0.5]
    parts = ["--parts", "sweep", "cached", "timeline", "--prompts", tmp_path / "log.jsonl"]
    status, result = bench("--url", server.url, "--admin-api-key", KEY, *loads, *parts)
    assert (status, result["complete"]) == (0, True)
    for burst in result["bursts"]:
        if burst["part"] == "arrivals":
            assert (burst["prompt_tokens"], burst["cut"]) == (100, 2)
        if burst["part"] == "cached":
            assert burst["cached_tokens"] > 0
        if (burst["part"], burst["load"]) == ("sweep", 1):  # 0.5.9 drops a request's salt
            assert (burst["cached_tokens"] == 0) == since("0.5.12")
    assert rows(result)["rate", 9, "on"]["speculating"] == 1
    assert f"to threshold {server.status()['on_threshold']}." in server.log
    shares = {n: {share for _, share, _ in t["modes"]} for n, t in result["timelines"].items()}
    assert (shares["off"], shares["on"]) == ({0}, {1})
    assert (tmp_path / "out-timeline.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_in_turn_with_adaptive_and_sglangs_own_generator(tiny, bench):
    flags, _ = tiny.flags("chain", threshold=2)
    names = ["--variants", "plain", "adaptive", "adaptive-zero"]
    status, result = bench(*flags, *names, "--in-turn", "--cold", "--parts", "sweep", "cross-check")
    assert status == 0
    assert all(len(group) == 1 for group in result["groups"])
    for name in names[1:]:
        left_out = any(note.startswith(f"{name} is left out") for note in result["notes"])
        assert left_out != (("sweep", 4, name) in rows(result))
    assert result["cross_check"]["their_tpot_ms"] > 0
    assert result["cross_check"]["generator"].endswith("server_traffic") == since("1.0.1")
    assert ("adaptive-zero" in result["variants"]) == (since("0.5.19"))


@pytest.mark.full
@pytest.mark.skipif(not since("1.0.1"), reason="other releases refuse them")
@pytest.mark.parametrize("algorithm", ["DFLASH", "DSPARK", "FROZEN_KV_MTP"])
def test_block_drafts_and_gemmas_assistant(algorithm, tiny, bench, tmp_path):
    if algorithm == "FROZEN_KV_MTP":
        flags, _ = gemma.Models(tmp_path).flags("overlap", threshold=2)
    else:
        flags, _ = tiny.flags(algorithm.lower(), threshold=2)
    names = ["--variants", "off", "on", "auto", "adaptive", "--speculative-algorithm", algorithm]
    status, result = bench(*flags, *names, "--parts", "sweep", "--pairs", 1)
    assert (status, result["complete"]) == (0, True)
    assert {facts["algorithm"] for facts in result["variants"].values()} == {algorithm}
    found = rows(result)
    assert [found["sweep", 4, name]["speculating"] for name in ("off", "on")] == [0, 1]
    assert found["sweep", 4, "on"]["accept_length"] >= 1
    assert found["sweep", 4, "auto"]["speculating"] is not None
    left_out = f"adaptive is left out: --speculative-adaptive does not cover {algorithm}."
    assert left_out in result["notes"]
