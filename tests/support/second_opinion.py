"""Asks doctor about each launch that a test makes, and fails where the server does otherwise."""

import json
import os
import traceback
from pathlib import Path

from specdial.tools.doctor import checks
from support import RELEASE

FILE = "doctor.json"
# What doctor and the status both have.
SHARED = ("worker", "draft_upkeep", "draft_upkeep_reason", "off_step")


def ask(flags, folder):
    """In a fork of the launcher, which has its imports, variables and faults."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        report = checks.new_report() | {"release": RELEASE}
        checks.check_launch(report, flags)
        Path(folder, FILE).write_text(json.dumps(report))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def answer(folder):
    path = Path(folder, FILE)
    assert path.exists(), f"doctor gave no answer:\n{Path(folder, 'log').read_text()[:3000]}"
    return json.loads(path.read_text())


def assert_foresaw_start(folder):
    report = answer(folder)
    doubts = report["refused"] + report["unchecked"]
    assert not doubts, f"the server started, but doctor said {doubts}"


def assert_foresaw_stop(folder, log):
    """A refusal before any weights load is also in the same words."""
    refused = answer(folder)["refused"]
    assert refused, f"doctor refused nothing, but the server stopped:\n{log[-3000:]}"
    if "specdial.errors." in log and "Load weight" not in log:
        first_lines = [reason.splitlines()[0][:100] for reason in refused]
        assert any(line in log for line in first_lines), f"doctor said {refused}:\n{log[-3000:]}"


def assert_foresaw_status(folder, status):
    report = answer(folder)
    found, foreseen = ({key: each[key] for key in SHARED} for each in (status, report))
    assert found == foreseen, f"the status has {found}, but doctor said {report}"
