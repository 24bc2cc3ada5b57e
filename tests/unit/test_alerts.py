"""Each alert rule fires on its own fault and on no other, in Prometheus's own evaluator."""

import json
import subprocess

import pytest

from support import monitoring

pytestmark = [pytest.mark.slow, pytest.mark.once]  # it fetches Prometheus

# What each counter gains in a minute, and each gauge's value.
COUNTERS = {
    "verified_requests_total{}": 6000,
    "accepted_tokens_total{}": 9000,
    "lookup_accepted_tokens_total{}": 100,
    "switches_total{}": 10,
    'steps_total{mode="speculative"}': 3000,
    'decode_seconds_total{depth="3",reason="auto"}': 40,
    'decode_seconds_total{depth="0",reason="unverifiable"}': 1,
    'saved_seconds_total{over="plain"}': 20,
    'lost_seconds_total{over="plain"}': 5,
}
GAUGES = {
    'self_check{result="passed"}': 1,
    'self_check{result="dropped"}': 0,
    'self_check{result="skipped"}': 0,
    'setting{setting="auto"}': 1,
    'setting{setting="8",dp_rank="1"}': 0,
}
FAULTS = {
    "SpecdialSelfCheckDroppedAPath": {'self_check{result="dropped"}': 1},
    "SpecdialSelfCheckSkipped": {'self_check{result="skipped"}': 1},
    "SpecdialLowAcceptLength": {"accepted_tokens_total{}": 300},
    "SpecdialLosingTime": {'saved_seconds_total{over="plain"}': 1},
    "SpecdialHeldOffByRequests": {'decode_seconds_total{depth="0",reason="unverifiable"}': 20},
    "SpecdialFlapping": {"switches_total{}": 1000},
    "SpecdialSettingsDiffer": {'setting{setting="8",dp_rank="1"}': 1},
}


def case(name, changes, firing, traffic=1):
    series = [
        {
            "series": "sglang:specdial_" + metric.replace("{", '{job="j",instance="a",'),
            "values": f"0+{value * traffic}x40" if metric in COUNTERS else f"{value}+0x40",
        }
        for metric, value in {**COUNTERS, **GAUGES, **changes}.items()
    ]
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in firing]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    check = {"expr": query, "eval_time": "35m", "exp_samples": expected}
    return {"name": name, "interval": "1m", "input_series": series, "promql_expr_test": [check]}


def test_each_alert_fires_on_its_fault_alone(tmp_path, pytestconfig):
    promtool = monitoring.program("promtool", required=pytestconfig.getoption("--full"))
    assert FAULTS.keys() == monitoring.ALERTS.keys()
    bad_rates = {k: v for fault in FAULTS.values() for k, v in fault.items() if k in COUNTERS}
    cases = [case(alert, fault, [alert]) for alert, fault in FAULTS.items()]
    cases += [case("sound", {}, []), case("nearly idle", bad_rates, [], traffic=0.005)]
    no_draft = dict.fromkeys(["accepted_tokens_total{}", "lookup_accepted_tokens_total{}"], 300)
    cases.append(case("lookup alone", no_draft, []))
    cases.append(case("prefill", {'setting{setting="8",engine_type="prefill"}': 1}, []))
    file = tmp_path / "cases.yml"
    file.write_text(json.dumps({"rule_files": [str(monitoring.RULES_FILE)], "tests": cases}))
    done = subprocess.run([promtool, "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
