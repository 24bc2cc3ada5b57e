"""Live control, metrics and the log."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

import specdial
from specdial import cli
from specdial.control.acceptance import RECENT
from specdial.control.settings import FIELDS
from specdial.control.spelling import meant
from specdial.operating.client import Client, RequestError, greedy
from support import monitoring, router
from support.runs import THRESHOLD, Flip, Request, prompts, run, wave

CHANGES = [
    ({"speculative_disable_batch_threshold": 0}, 0),
    ({"speculative_batch_schedule": "8:2"}, 2),
    ({"speculative_disable_batch_threshold": "auto"}, None),
    ({"speculative_disable_batch_threshold": 4}, 3),
]


def test_changes_take_effect_on_a_request_in_flight(tiny, server):
    (prompt,) = prompts(1)
    server.set(speculative_disable_batch_threshold=4)
    chunks = server.stream({"input_ids": prompt, "sampling_params": greedy(450)})
    next(chunks)
    for change, depth in CHANGES:
        server.set(**change)
        status = server.status()
        assert status["reason"].startswith("auto") if depth is None else status["depth"] == depth
    *_, last = chunks
    assert last["text"] == tiny.tokenizer.decode(
        tiny.greedy([Request(prompt, 450)])[0], skip_special_tokens=True
    )


@pytest.mark.parametrize("key", [None, "another-key"])
def test_a_change_needs_the_admin_key(tiny, key):
    server = tiny.shared("chain")
    server.set(speculative_disable_batch_threshold=5)
    stranger = Client(server.url, key)
    with pytest.raises(RequestError) as ours:
        stranger.set(speculative_disable_batch_threshold=0)
    with pytest.raises(RequestError) as other:
        stranger.call("/flush_cache", {})
    assert ours.value.status == other.value.status == 401
    assert server.status()["threshold"] == 5


def test_set_and_status_control_a_server_and_leave_a_trace(server, capsys):
    server.set(speculative_disable_batch_threshold=5)
    assert cli.main(["set", "8:2", server.url, "--admin-api-key", server.key]) == 0
    assert capsys.readouterr().out == f"{server.url}: 5 -> 8:2\n"
    assert "the setting changed from threshold 5 to schedule 8:2." in server.log
    in_force = [labels for labels, on in exported(server)["setting"] if on]
    assert [labels["setting"] for labels in in_force] == ["8:2"]

    assert cli.main(["set", "8:9", server.url, "--admin-api-key", server.key]) == 1
    assert "It refused: --speculative-batch-schedule: depth 9 is above" in capsys.readouterr().err
    assert "a live change was refused: --speculative-batch-schedule: depth 9" in server.log

    assert cli.main(["status", "--json", server.url]) == 0
    (status,) = json.loads(capsys.readouterr().out)["servers"][0]["ranks"]
    assert (status["schedule"], status["method"]) == ("8:2", "EAGLE3")
    assert (status["version"], status["self_check"]) == (specdial.__version__, "passed")


@pytest.mark.once
def test_off_and_on_reach_a_server_through_the_router(tiny, capsys):
    server = tiny.shared("overlap")
    requests = [Request(prompt, 12) for prompt in prompts(6)]
    with router.running([server.url], "--worker-urls", server.url) as front:
        for value, taken, unused in (
            ("off", "plain", "speculative"),
            ("on", "speculative", "plain"),
        ):
            assert cli.main(["set", value, front.url, "--admin-api-key", server.key]) == 0
            counters = run(server, requests, "keep").counters
            assert counters[f"{taken}_steps"] > counters[f"{unused}_steps"] == 0
        server.flush_cache()
        status = server.status()
        assert capsys.readouterr().out.endswith(f"0 -> on, up to {status['threshold']} requests\n")
        assert cli.main(["status", "--json", front.url]) == 0
    (found,) = json.loads(capsys.readouterr().out)["servers"]
    assert (found["url"], found["router"], found["ranks"]) == (server.url, front.url, [status])


@pytest.mark.parametrize("value", [4, "auto"])
def test_a_misspelt_key_is_refused_with_a_suggestion(server, value):
    server.set(speculative_disable_batch_threshold=5)
    with pytest.raises(RequestError, match="Did you mean speculative_disable_batch_thr") as error:
        server.set(speculative_disable_bach_threshold=value)
    assert (error.value.status, server.status()["threshold"]) == (400, 5)


def test_no_key_of_sglangs_is_taken_for_one_of_ours(tiny):
    server = tiny.shared("overlap")
    change = {"server_args": {"speculative_accept_threshold_acc": 1.0}}
    assert server.call("/set_internal_state", change) == [True]
    stock = server.call("/server_info").keys() - set(FIELDS)
    assert len(stock) > 200
    assert [key for key in stock if meant(key)] == []


def exported(server):
    """Our samples, as pairs of labels and a value, by the end of their name."""
    found = {}
    for family in text_string_to_metric_families(server.call("/metrics")):
        for name, labels, value, *_ in family.samples:
            found.setdefault(name.removeprefix("sglang:specdial_"), []).append((labels, value))
    return found


def test_every_series_of_the_dashboard_and_the_alerts_is_exported(server):
    # SGLang's series begin with traffic. 0.5.9 does not time a short answer unless it streams.
    list(server.stream({"input_ids": prompts(1)[0], "sampling_params": greedy(12)}))
    found, wanted = exported(server), monitoring.selectors()
    assert len(wanted) > 10
    for name, equal in wanted:
        series = found.get(name.removeprefix("sglang:specdial_"), [])
        assert any(equal <= labels.items() for labels, _ in series), (name, equal)


def test_the_accept_length_is_that_of_recent_answers(server):
    requests = [Request(prompt, 72) for prompt in prompts(16)]
    counters = run(server, requests, len(requests)).counters
    server.flush_cache()
    length = 1 + counters["accepted_tokens"] / counters["verified_requests"]
    assert counters["verified_requests"] > RECENT
    assert length > 1.5
    assert exported(server)["accept_length"][0][1] == pytest.approx(length, rel=0.1)


def test_metrics_agree_with_the_status(server):
    run(server, wave(prompts(5)), THRESHOLD)
    server.flush_cache()
    status, text = server.status(), server.call("/metrics")

    def metric(name, label="model_name"):
        return float(re.search(rf"^sglang:specdial_{name}{{.*{label}.*}} (\S+)", text, re.M)[1])

    assert metric("steps_total", '"speculative"') == status["speculative_steps"]
    assert metric("steps_total", '"plain"') == status["plain_steps"]
    assert metric("switches_total") == status["switches"] >= 2
    assert (metric("speculating"), metric("depth")) == (1, 3)
    assert 1 <= metric("accept_length") <= 4
    assert metric("estimated_gain") == status["estimated_gain"]
    assert metric("verified_requests_total") == status["verified_requests"]
    assert metric("accepted_tokens_total") == status["accepted_tokens"]
    assert metric("self_check", '"passed"') == 1

    found = exported(server)

    def total(name, **wanted):
        return sum(value for labels, value in found[name] if wanted.items() <= labels.items())

    assert total("decode_steps_total", depth="0") == status["plain_steps"]
    assert total("decode_steps_total") == status["plain_steps"] + status["speculative_steps"]
    assert total("decode_seconds_total", depth="0", reason="threshold") > 0
    assert total("decode_seconds_total") == pytest.approx(status["decode_seconds"], abs=1e-3)
    for rival in ("plain", "always_on"):
        net = total("saved_seconds_total", over=rival) - total("lost_seconds_total", over=rival)
        assert net == pytest.approx(status[f"seconds_saved_over_{rival}"], abs=1e-3)


@pytest.mark.full
def test_the_log_gives_reasons_but_not_a_line_for_every_switch(tiny):
    with tiny.start("chain") as server:
        run(server, [Request(prompt, 5) for prompt in prompts(4)], THRESHOLD)
        assert "speculation is off: batch of 4 is above the threshold of 2." in server.log
        assert run(server, [Request(prompts(1)[0], 200)], Flip(1.0)).counters["switches"] > 100
        assert server.log.count("specdial: speculation is") < 20
