import re

import pytest

from specdial import cli
from specdial.errors import SpecdialError
from specdial.tools.simulation.profiles import PROFILES, SATURATING, TABLES
from specdial.tools.simulation.server import Server
from specdial.tools.simulation.traces import read_trace


def test_the_saturating_profile_has_its_two_rates():
    plain = 512 / SATURATING.seconds(0, 512, 512)
    assert plain == pytest.approx(773, rel=0.01)
    assert plain * SATURATING.gain(512) == pytest.approx(354, rel=0.01)


def test_a_block_costs_as_much_to_draft_at_every_depth():
    block = PROFILES["b200-gsm8k-dflash"]
    assert [block.gain(size) for size in (1, 8, 32)] == pytest.approx([2.4, 2.1, 1.6], rel=0.04)
    off, shallow, full = (block.seconds(depth, 1, 512) for depth in (0, 1, 9))
    assert shallow - off > 0.9 * (full - off)
    # Under load it is verifying that costs, and a lower depth saves most of that.
    off, shallow, full = (block.seconds(depth, 512, 512) for depth in (0, 1, 9))
    assert shallow - off < 0.3 * (full - off)
    server = Server(block)
    assert (server.widths[5], max(server.widths), server.resume_seconds) == (6, 9, 0)


def test_fits_predict_the_columns_that_they_did_not_see():
    errors = [abs(error) for table in TABLES for error in table.held_out_errors().values()]
    assert len(errors) == 20
    assert sum(errors) / len(errors) < 0.06
    for table in TABLES:
        documented = 0.06 if table.shape.name.startswith("b200") else 0.13
        if table.shape.drafts_a_block:
            documented = 0.09
        assert round(max(map(abs, table.held_out_errors().values())), 3) <= documented


@pytest.mark.parametrize(
    "text",
    [
        "0,1\n2.5,64\n5,0",
        "\ufeffseconds,requests\r\n0,1\r\n\r\n2.5,64\r\n5,0\r\n",
        "0;1\n2,5;64\n5;0",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, text):
    path = tmp_path / "load.csv"
    path.write_bytes(text.encode())
    trace, duration = read_trace(path)
    assert (duration, trace(0.4), trace(0.6)) == (5, 1, 64)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,1\n0,2", "a time after the row above's"),
        ("0,1\n1,-2", "a number of requests"),
        ("0,1\n1", "a number of requests"),
        ("time,load\nn/a,1\n2,1\n3,0", "a time"),
    ],
)
def test_a_bad_row_is_named(tmp_path, text, expected):
    path = tmp_path / "load.csv"
    path.write_text(text)
    with pytest.raises(SpecdialError, match=f"line 2: expected {expected}"):
        read_trace(path)


@pytest.mark.slow
def test_the_command_prints_the_comparison_and_draws_the_plot(tmp_path, capsys):
    trace, plot = tmp_path / "load.csv", tmp_path / "plot.png"
    trace.write_text("0,1\n20,128\n40,0\n")
    flags = ["--profile", "b200-gsm8k-60", "--seeds", "1", "--trace", str(trace)]
    assert cli.main(["simulate", *flags, "--plot", str(plot)]) == 0
    output = capsys.readouterr().out
    row = next(line for line in output.splitlines() if " trace " in line)
    auto, _, always, never, _, by_acceptance = map(float, re.findall(r"\d\.\d{3}", row))
    assert auto > max(always, never, by_acceptance)
    assert "left out of the fit" in output
    assert plot.read_bytes().startswith(b"\x89PNG")
