"""The dashboard's queries, in Prometheus's own evaluator, over series as SGLang labels them."""

import json
import re
import subprocess

import pytest

from support import monitoring

RANK = 'instance="a",dp_rank="0"'
# A gauge's value, or what a counter gains in a minute.
SERIES = {
    f'num_running_reqs{{{RANK},tp_rank="0",priority=""}}': "5+0",
    f'num_running_reqs{{{RANK},tp_rank="1",priority=""}}': "5+0",  # if all schedulers report
    f'num_running_reqs{{{RANK},tp_rank="0",priority="3"}}': "2+0",
    'num_running_reqs{instance="p",engine_type="prefill"}': "9+0",
    f'realtime_tokens_total{{{RANK},tp_rank="0",mode="decode"}}': "0+600",
    f'realtime_tokens_total{{{RANK},tp_rank="1",mode="decode"}}': "0+600",
    f'realtime_tokens_total{{{RANK},tp_rank="0",mode="prefill_compute"}}': "0+9000",
    'realtime_tokens_total{instance="a",dp_rank="1",mode="decode"}': "0+1200",
    'inter_token_latency_seconds_sum{instance="a"}': "0+60",
    'inter_token_latency_seconds_count{instance="a"}': "0+240",
}
EXPECTED = {
    "Running requests": (f"{{{RANK}}}", 5),
    "Tokens a second": ('{instance="a"}', 30),
    "Time per token": ("{}", 0.25),
}


def test_every_panel_keeps_to_one_model():
    variables = {each["name"]: each for each in monitoring.DASHBOARD["templating"]["list"]}
    assert not (variables["model"]["multi"] or variables["model"]["includeAll"])
    for query in [*monitoring.PANELS, variables["instance"]["query"]]:
        assert re.findall(r'sglang:\w+(\{model_name="\$model")?', query).count("") == 0, query


@pytest.mark.slow
def test_the_panels_of_load_count_each_request_and_token_once(tmp_path, pytestconfig):
    promtool = monitoring.program("promtool", required=pytestconfig.getoption("--full"))
    series = [
        {
            "series": "sglang:" + name.replace("{", f'{{model_name="{model}",'),
            "values": f"{values if model == 'org/m' else '99+9999'}x30",
        }
        for model in ("org/m", "other")
        for name, values in SERIES.items()
    ]
    queries = {each["title"]: each["targets"][0]["expr"] for each in monitoring.DASHBOARD["panels"]}
    checks = [
        {
            "expr": monitoring.as_grafana_sends(queries[title], "org/m"),
            "eval_time": "20m",
            "exp_samples": [{"labels": labels, "value": value}],
        }
        for title, (labels, value) in EXPECTED.items()
    ]
    file = tmp_path / "cases.yml"
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    file.write_text(json.dumps({"tests": [case]}))
    done = subprocess.run([promtool, "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
