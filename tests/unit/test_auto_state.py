"""`--speculative-auto-state`: what is saved, and what becomes of a file that does not fit."""

import errno
import json
import math
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from specdial.control.auto import Planner
from specdial.control.memory import recall, remember
from specdial.control.modes import Lookups, mode_of
from specdial.runtime.reports import state_file
from specdial.runtime.reports.state_file import StateFile
from specdial.tools.simulation.engine import World, simulate
from specdial.tools.simulation.profiles import PROFILES
from support import REPO

KEY = {"model": "llama", "hardware": "H100"}


def world(seed=0, name="saturating-773-354", requests=16):
    return World(PROFILES[name], lambda _: requests, seed=seed, duration=math.inf)


@pytest.fixture(scope="module")
def learnt():
    switch = world().server.switch()
    simulate(world(), steps=1500, switch=switch)
    return switch.learner.planner


@pytest.fixture
def path(tmp_path, learnt):
    StateFile(tmp_path / "auto.json", KEY).write(remember(learnt))
    return tmp_path / "auto.json"


def names_beside(path):
    return sorted(each.name for each in path.parent.iterdir())


def fresh():
    return world().server.switch().learner.planner


def test_a_loaded_planner_plans_as_the_saved_one(path, learnt):
    planner = fresh()
    assert planner.plan(explore=False) != learnt.plan(explore=False)
    assert StateFile(path, KEY).load(planner) == "loaded"
    # It shows no gain over plain decoding until it has timed both on this machine.
    assert planner.plan(explore=False) == learnt.plan(explore=False)._replace(compared=0)
    assert names_beside(path) == ["auto.json", "auto.json.lock"]


def test_the_status_says_not_saved_for_as_long_as_saves_fail(path, learnt, monkeypatch, caplog):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file, failures = StateFile(path, KEY), []
    file.latest, file.on_save = remember(learnt), failures.append
    with monkeypatch.context() as patch:
        patch.setattr(state_file.os, "fsync", full_disk)
        file.save()
        file.save()
    file.save()
    assert failures == [*[f"not saved to {path}: No space left on device"] * 2, None]
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_file_of_format_1_opens():
    path = REPO / "tests/support/auto-state-format-1.json"
    saved = json.loads(path.read_text())["servers"][0]["saved"]
    planner = Planner({0: 1, 1: 2})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: saved)
        assert StateFile(path, KEY).load(planner) == "loaded"
    assert (planner.yields.level, planner.busiest) == (0.25, 3)


def test_a_file_of_format_1_opens_on_a_server_that_has_gained_lookup():
    path = REPO / "tests/support/auto-state-format-1.json"
    saved = json.loads(path.read_text())["servers"][0]["saved"]
    before, alone = Planner({0: 1, 1: 2}), mode_of(1, 0)
    planner = Planner({0: 1, 1: 2, alone: 2, mode_of(7, 1): 8}, lookups=Lookups())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: saved)
        assert [StateFile(path, KEY).load(each) for each in (before, planner)] == ["loaded"] * 2
    old, new = (each.costs.mean.reshape(2, len(each.modes), -1) for each in (before, planner))
    assert new[:, :2] == pytest.approx(old)
    assert (new[0, 2] < new[0, 1]).all(), "lookup alone starts cheaper than the draft's depth"
    assert np.linalg.eigvalsh(planner.costs.covariance).min() > -1e-9
    planner.lookup.share.value, planner.lookup.trust = 0.9, 8
    again = Planner({0: 1, 1: 2, alone: 2}, lookups=Lookups())
    recall(again, remember(planner))
    assert (again.lookup.share.value, again.lookup.trust) == (0.9, 8)


def test_the_first_steps_from_a_saved_state_are_as_good_as_later_ones(learnt):
    scores = {"afresh": [], "saved": [], "later": []}
    for seed in range(1, 5):
        switch = world().server.switch()
        recall(switch.learner.planner, remember(learnt))
        switch.plan_again()
        scores["afresh"].append(simulate(world(seed), steps=200).score)
        scores["saved"].append(simulate(world(seed), steps=200, switch=switch).score)
        scores["later"].append(simulate(world(seed), steps=1000, switch=switch).score)
    afresh, saved, later = map(np.mean, scores.values())
    assert saved >= 0.98 * later > afresh


def edited(change):
    def edit(text):
        content = json.loads(text)
        change(content)
        return json.dumps(content)

    return edit


def flip_a_digit(content):
    arrays = content["servers"][0]["arrays"]
    text = arrays["cost_mean"]
    arrays["cost_mean"] = text[:50] + ("A" if text[50] != "A" else "B") + text[51:]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: "", "is damaged"),
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: '{"model-path": "x"}', "is not a state of auto"),
        (edited(flip_a_digit), "is damaged .*check"),
        (edited(lambda c: c.update(servers=[3])), "is damaged"),
        (edited(lambda c: c["servers"][0]["arrays"].pop("shape")), "shape is missing"),
        (edited(lambda c: c["servers"][0]["arrays"].update(shape=3)), "is damaged"),
        (edited(lambda c: c["servers"][0].update(saved=1e9)), "is over 30 days old"),
        (edited(lambda c: c["servers"][0]["key"].update(hardware="A")), "different hardware$"),
    ],
)
def test_a_file_that_does_not_fit_gives_a_warning_and_a_fresh_start(path, caplog, damage, reason):
    path.write_text(damage(path.read_text()))
    planner, file = fresh(), StateFile(path, KEY)
    assert re.search(reason, file.load(planner))
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert planner.plan() == fresh().plan()
    file.write(remember(planner))
    assert file.load(planner) == "loaded"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again(path, encoding):
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert StateFile(path, KEY).load(fresh()) == "loaded"


def test_nothing_of_another_server_or_program_is_lost(path, learnt):
    StateFile(path, {**KEY, "model": "qwen"}).write(remember(fresh()))
    planner = fresh()
    assert StateFile(path, KEY).load(planner) == "loaded"
    assert planner.busiest == learnt.busiest
    path.write_text("model-path: x")
    StateFile(path, KEY).write(remember(learnt))
    assert [each.read_text() for each in path.parent.glob("*.bak")] == ["model-path: x"]


def test_a_write_that_fails_leaves_the_old_file(path, learnt, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(state_file.os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        StateFile(path, KEY).write(remember(fresh()))
    assert path.read_bytes() == before
    assert names_beside(path) == ["auto.json", "auto.json.lock"]


def test_what_a_killed_save_leaves_is_removed_by_the_next(path, learnt):
    code = (
        "import os, sys; from specdial.runtime.reports.state_file import StateFile;"
        "os.fsync = lambda _: os.kill(os.getpid(), 9); StateFile(sys.argv[1], {}).write({})"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -9
    assert len(list(path.parent.glob("*.tmp"))) == 1
    path.with_name("auto.json.notes.tmp").touch()
    StateFile(path, KEY).write(remember(learnt))
    assert names_beside(path) == ["auto.json", "auto.json.lock", "auto.json.notes.tmp"]


def test_servers_that_save_at_once_all_keep_their_entries(tmp_path, learnt):
    files = [StateFile(tmp_path / "auto.json", {"model": str(index)}) for index in range(8)]
    memory, together = remember(learnt), threading.Barrier(len(files))

    def save(file):
        together.wait()
        file.write(memory)

    with ThreadPoolExecutor(len(files)) as pool:
        list(pool.map(save, files))
    assert [file.load(fresh()) for file in files] == ["loaded"] * len(files)


def test_a_later_format_is_neither_read_nor_overwritten(path):
    later = edited(lambda content: content.update(format=3))(path.read_text())
    path.write_text(later)
    assert "is in a later format than 2" in StateFile(path, KEY).load(fresh())
    with pytest.raises(OSError, match="is in a later format than 2"):
        StateFile(path, KEY).write(remember(fresh()))
    assert path.read_text() == later
