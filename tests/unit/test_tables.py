"""Tables and progress keep users' text as it is, wherever they are printed."""

import io
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdial import tables
from specdial.tables import Column
from specdial.tools.bench.progress import Progress, Steps
from specdial.tools.gpucheck.report import Finding, Report
from support import REPO, reports

COLUMNS = [Column("name", "left"), Column("tok/s", width=7)]
MARKUP = "[bold]a[/b] :smile: \\[x] 12 /path"


def test_a_table_is_as_wide_as_its_cells():
    assert tables.table(COLUMNS, [("threshold", 1.5), ("模型", None)]) == [
        "name         tok/s",
        "threshold      1.5",
        "模型             -",
    ]


def test_rows_that_come_one_by_one_line_up():
    assert tables.header(COLUMNS) == "name    tok/s"
    assert tables.row(COLUMNS, ["on", 12]) == "on         12"


@pytest.mark.parametrize("text", [MARKUP, "word " * 2000 + "end", "x" * 5000])
def test_text_stays_text_whatever_the_terminal(text, monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    assert tables.row(COLUMNS, [text, 1]) == f"{text}        1"


@given(st.text("ab 模é[]/\t\n\r\u2028"))
def test_no_word_is_lost(text):
    assert tables.row(COLUMNS, [text, ""]).split() == text.split()


def test_the_gpu_checks_report_has_its_columns(tmp_path, capsys):
    report = Report(tmp_path / "report.txt")
    report.add(Finding("graphs", True, MARKUP))
    report.add(Finding("serving", False, "Its log ends:\n  [rank 0] stopped"))
    output = capsys.readouterr().out
    assert output.splitlines() == [
        f"  ok    graphs      {MARKUP}",
        "  FAIL  serving     Its log ends:",
        "                      [rank 0] stopped",
    ]
    assert (reports.passed(output), report.failures) == (["graphs"], 1)
    assert (tmp_path / "report.txt").read_text() == output


def test_progress_in_a_log_is_a_plain_line_now_and_then(capsys):
    progress = Progress({"a": Steps(3, 1)})
    progress.logged = -float("inf")
    with progress.shown():
        progress.advance("a", MARKUP)
        progress.advance("a", "too soon")
    assert capsys.readouterr().err == f"[1/3, 0:00 left] {MARKUP}\n"


def test_progress_on_a_terminal_gives_the_cursor_back_after_ctrl_c(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    progress = Progress({"a": Steps(2, 1)})
    with pytest.raises(KeyboardInterrupt), progress.shown():
        progress.advance("a", MARKUP)
        raise KeyboardInterrupt
    assert f"[1/2, 0:00 left] {MARKUP}" in terminal.getvalue()
    assert "\x1b[?25h" in terminal.getvalue()


def test_the_bundle_needs_none_of_richs_own_dependencies():
    assert "\nrich==" in (REPO / "scripts/requirements/bundle.txt").read_text()
    code = (
        "import sys; sys.modules.update(pygments=None, markdown_it=None);"
        "from specdial.tools.gpucheck.report import Finding, Report;"
        "Report(None).add(Finding('graphs', True, 'replayed'))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=REPO / "overlay")
    assert b"replayed" in output
