"""The dashboard's and the rules' queries, in a real Prometheus that scrapes a real server."""

import math
import re

import pytest

from support import monitoring
from support.monitoring import as_grafana_sends, eventually
from support.runs import THRESHOLD, prompts, run, wave

pytestmark = pytest.mark.full


def test_every_query_has_an_answer(tiny, tmp_path):
    server = tiny.shared("overlap")
    with monitoring.scraping(server.url, tmp_path) as prometheus:

        def total(name):
            return sum(value for _, value in prometheus.query(f"sglang:specdial_{name}"))

        def sglangs(selector):
            return sum(value for _, value in prometheus.query(f"sglang:{selector}"))

        run(server, wave(prompts(5), short=40), THRESHOLD)  # SGLang's series begin with traffic
        server.flush_cache()
        ((labels, _),) = eventually(lambda: prometheus.query("sglang:specdial_depth"), "a scrape")
        before = server.status()
        eventually(lambda: total("accepted_tokens_total") == before["accepted_tokens"], "the start")
        decoded, tokens = -sglangs('realtime_tokens_total{mode="decode"}'), 0
        for seed in range(3):
            answers = run(server, wave(prompts(5, seed), short=40), THRESHOLD).tokens
            tokens += sum(len(answer) - 1 for answer in answers)  # a prefill makes the first
        server.flush_cache()
        status = server.status()
        steps = status["speculative_steps"] + status["plain_steps"]
        eventually(lambda: total("decode_steps_total") == steps, "the last step")

        # Steps with speculation on and off both count. A last step may overshoot an answer's end.
        decoded += sglangs('realtime_tokens_total{mode="decode"}')
        assert tokens <= decoded < 1.15 * tokens

        answers = {
            query: prometheus.query(as_grafana_sends(query, labels["model_name"]))
            for query in monitoring.PANELS
        }
        for query, series in answers.items():
            assert not prometheus.query(as_grafana_sends(query, "another/model")), query
            assert series, query
            assert all(math.isfinite(value) for _, value in series), query

        def panel(part):
            (series,) = (series for query, series in answers.items() if part in query)
            return {"".join(labels.values()): value for labels, value in series}

        accepted, verified = (
            status[name] - before[name] for name in ("accepted_tokens", "verified_requests")
        )
        # Prometheus extends a counter's increase to the window's edge, unless that passes 0.
        assert [*panel("verified").values()] == [pytest.approx(1 + accepted / verified, rel=0.3)]
        assert [*panel("lookup").values()] == [0]
        assert panel("by (reason)") == {"threshold": pytest.approx(1)}
        assert panel("by (setting)") == {str(THRESHOLD): 1}
        assert panel("by (result)") == {"passed": 1}

        # Without its limits, a rule that matches its labels rightly gives every series.
        for name, rule in monitoring.ALERTS.items():
            assert prometheus.query(re.sub(r" ([<>]|==) [\d.]+", "", rule)), name
        eventually(lambda: {rule["health"] for rule in prometheus.rules()} == {"ok"}, "sound rules")
        assert {rule["name"] for rule in prometheus.rules()} == monitoring.ALERTS.keys()
        assert [rule["name"] for rule in prometheus.rules() if rule["state"] == "firing"] == []
