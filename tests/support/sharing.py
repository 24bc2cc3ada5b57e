"""The part of scripts/test that runs inside pytest.

Several runs of pytest get one folder, with a plan in it. Each takes the next file of tests that
no other has taken, so it imports SGLang once and keeps its shared servers from file to file.
"""

import itertools
import json
import re
from pathlib import Path

import pytest

from specdial.tools.server import Server
from specdial.wrapping import wrap
from support import RELEASE


def is_listed(item, row):
    """Whether a release's row of tests/releases.toml has this test."""
    keys = (item.path.parent.name, f"{item.path.parent.name}/{item.path.stem}")
    found = [group[key] for group in row for key in keys if key in group]
    usual = not (item.get_closest_marker("full") or item.get_closest_marker("once"))
    return any(usual if names is True else re.search(names, item.name) for names in found)


def refuse_stale_entries(items, row):
    """A test that was renamed would otherwise leave the table without a word."""
    entries = [{key: names} for group in row for key, names in group.items()]
    stale = [entry for entry in entries if not any(is_listed(item, [entry]) for item in items)]
    if stale:
        raise pytest.UsageError(f"No test on {RELEASE} matches {stale}. Mend tests/releases.toml.")


class Sharing:
    def __init__(self, config, folder):
        self.config, self.folder = config, folder
        plan = json.loads((folder / "plan").read_text())
        self.row, self.fingerprints = plan["row"], plan["fingerprints"]
        self.record = Path(plan["record"])
        self.reports, self.starts = [], 0
        wrap(Server, "__init__", self._count_start)

    def _count_start(self, stock, *args, **kwargs):
        self.starts += 1
        return stock(*args, **kwargs)

    def _key(self, item):
        return f"{self.fingerprints.get(item.nodeid.partition('::')[0])} {item.nodeid}"

    def _passed_before(self):
        lines = self.record.read_text().splitlines() if self.record.exists() else []
        latest = dict(line.rpartition(" ")[::2] for line in lines)
        return {key for key, outcome in latest.items() if outcome == "passed"}

    def _note(self, item, outcome, seconds=0):
        result = {"release": RELEASE, "test": item.nodeid, "outcome": outcome}
        with (self.folder / "results").open("a") as file:
            file.write(json.dumps(result | {"seconds": seconds, "starts": self.starts}) + "\n")
        self.starts = 0

    def _take(self, items):
        """Yields the tests of one file after another, and takes each file only when it is due."""
        done = self._passed_before() if self.config.getoption("--full") else set()
        for path in dict.fromkeys(item.path for item in items):
            try:
                (self.folder / f"{path.parent.name}-{path.name}").touch(exist_ok=False)
            except FileExistsError:
                continue
            for item in (item for item in items if item.path == path):
                if self._key(item) in done:
                    self._note(item, "passed before")
                else:
                    yield item
        (self.folder / "all taken").touch()

    def pytest_runtestloop(self, session):
        if session.testsfailed or self.config.getoption("--collect-only"):
            return None  # pytest's own loop reports errors of collection, and runs nothing.
        tests = itertools.chain(self._take(session.items), [None])
        for item, following in itertools.pairwise(tests):
            self.reports = []
            self.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            outcomes = {each.outcome for each in self.reports if not hasattr(each, "wasxfail")}
            if not any(report.when == "call" for report in self.reports):  # as under --setup-plan
                outcomes.add("skipped")
            outcome = next(each for each in ("failed", "skipped", "passed") if each in outcomes)
            with self.record.open("a") as file:
                file.write(f"{self._key(item)} {outcome}\n")
            self._note(item, outcome, sum(report.duration for report in self.reports))
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        self.reports.append(report)
        if report.failed:  # pytest would show it only at the end of a long run.
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_line(f"\nFAILED {report.nodeid}\n{report.longreprtext}")
