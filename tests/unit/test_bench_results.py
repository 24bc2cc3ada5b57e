"""A stored result of `specdial bench`: its report, its plot, and a simulator's profile of it."""

import json
from pathlib import Path

import pytest

from specdial import cli
from specdial.errors import SpecdialError
from specdial.tools.bench import records, summary
from specdial.tools.bench.plan import Plan
from specdial.tools.bench.results import Result
from specdial.tools.simulation.measured import read_table
from specdial.tools.simulation.profiles import Profile, accept_length

ROOT = Path(__file__).parents[2]
STORED = sorted([*ROOT.glob("tests/support/bench-result-*.json"), *ROOT.glob("bench/results/*")])
SERVER = Profile("server", 10, 0.5, 4, 0.4, 0.6)


def write_result(path, loads=(1, 4, 16, 32, 64)):
    """As if SERVER had been measured, on a machine whose speed changes from round to round."""
    result = Result({"trace": [1, 64]}, complete=True)
    facts = {"sglang": "$x_1$", "num_steps": 3, "num_draft_tokens": 4, "host_mib": 100}
    result.variants = {"plain": facts, "always": facts}
    for load in loads:
        for index in range(10):
            plain = load / SERVER.seconds(0, load, 512) * (0.9, 1 / 0.9)[index % 2]
            for name, gain in (("plain", 1), ("always", SERVER.gain(load))):
                drafts = round(1000 * (accept_length(0.6, 3) - 1))
                place = {"part": "sweep", "load": load, "variant": name, "round": index}
                figures = {"tpot_ms": [index], "ttft_ms": [], "verifies": 1000, "accepted": drafts}
                result.bursts.append({**place, "rate": plain * gain, **figures})
    result.claim(path)
    result.save()
    return path


def test_a_result_is_reported_and_plotted_and_nothing_is_overwritten(tmp_path, capsys):
    path, plot = write_result(tmp_path / "a.json"), tmp_path / "a.svg"
    crossing = max(load for load in range(1, 64) if SERVER.gain(load) > 1)
    command = ["bench", "--report", str(path), "--plot", str(plot)]
    assert cli.main(command) == 0
    advised = int(capsys.readouterr().out.partition("batch-threshold ")[2].partition(":")[0])
    assert advised == pytest.approx(crossing, abs=1)
    assert "crossover" in plot.read_text()
    assert "SGLang $x_1$" in plot.read_text()
    assert cli.main(command) == 1
    with pytest.raises(SpecdialError, match="exists"):
        Result({}).claim(path)


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_a_stored_result_opens_with_the_figures_that_it_had(path, capsys):
    result = Result.read(path)
    again = summary.summarise(result)
    for figures in ("rows", "ratios", "crossover"):  # the advice is today's
        assert again[figures] == result.summary[figures]
    assert cli.main(["bench", "--report", str(path)]) == 0
    printed = capsys.readouterr().out
    assert f"{result.summary['ratios'][0]['ratio']:.3f}" in printed
    old_sweep = "sweep" in result.settings["parts"] and json.loads(path.read_text())["format"] == 1
    assert ("timed only the start of each answer" in printed) == old_sweep


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_the_records_describe_a_stored_result(path):
    result = Result.read(path)
    found = {
        records.RunSettings: [result.settings],
        records.VariantFacts: result.variants.values(),
        records.Burst: result.bursts,
        records.Summary: [result.summary],
        records.Row: result.summary["rows"],
        records.Comparison: result.summary["ratios"],
        records.CrossCheck: filter(None, [result.cross_check]),
        records.Resume: filter(None, [result.resume]),
        records.Timeline: result.timelines.values(),
    }
    for kind, values in found.items():
        for value in values:
            assert kind.__required_keys__ <= value.keys() <= kind.__annotations__.keys()
    assert records.RunSettings.__annotations__.keys() >= Plan.__annotations__.keys()


def test_a_simulators_profile_is_recovered_from_a_result(tmp_path):
    table = read_table(write_result(tmp_path / "a.json"))
    for name in ("base", "per_request", "drafting", "per_draft_token", "acceptance"):
        assert getattr(table.fit(), name) == pytest.approx(getattr(SERVER, name), rel=0.01)
    with pytest.raises(SpecdialError, match="two loads or more"):
        read_table(write_result(tmp_path / "b.json", loads=[1]))


def test_a_simulators_profile_leaves_out_the_prefill(tmp_path):
    result = Result.read(write_result(tmp_path / "a.json"))
    for burst in result.bursts:
        burst.update(decode_rate=burst["rate"], rate=1)
    result.claim(tmp_path / "b.json")
    result.save()
    assert read_table(tmp_path / "b.json").fit().base == pytest.approx(SERVER.base, rel=0.01)
