import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdial.control.load import Load
from specdial.control.policy import ThresholdPolicy
from specdial.control.settings import (
    MAX_BATCH,
    RESUME,
    SCHEDULE,
    THRESHOLD,
    Settings,
    SettingsError,
)
from specdial.control.switch import Switch
from specdial.runtime import load
from support.live import update


@pytest.mark.parametrize("value", [8, "8", " 8 ", "+8"])
def test_a_threshold_reads_the_same_from_every_source(value):
    assert Settings.parse({THRESHOLD: value}) == Settings(8)


@pytest.mark.parametrize(
    "value", [-1, "-1", "", "8.5", 8.0, True, "1e3", "1_0", [8], "8,16", "9" * 5000]
)
def test_a_malformed_threshold_is_refused(value):
    with pytest.raises(SettingsError, match="--speculative-disable-batch-threshold must be"):
        Settings.parse({THRESHOLD: value})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({THRESHOLD: 4, RESUME: 5}, r"\(5\) must not be above .* \(4\)"),
        ({THRESHOLD: 64, MAX_BATCH: 32}, "is above --speculative-max-batch-size"),
        ({THRESHOLD: 0, MAX_BATCH: 0}, "1 or more"),
        ({MAX_BATCH: 8}, "--speculative-max-batch-size needs"),
    ],
)
def test_flags_that_disagree_are_refused(values, message):
    with pytest.raises(SettingsError, match=message):
        Settings.parse(values)


@pytest.mark.parametrize(
    ("threshold", "largest_graph", "cap", "ceiling"),
    [
        (8, 24, 48, 48),
        (8, 256, 256, 48),
        (64, 256, 256, 64),
        (64, 24, 128, 64),
        (9999, 24, 2048, 9999),
    ],
)
def test_the_request_cap_and_the_graph_ceiling(threshold, largest_graph, cap, ceiling):
    settings = Settings(threshold)
    assert (settings.request_cap(largest_graph), settings.graph_ceiling) == (cap, ceiling)


@given(st.integers(0, 9), st.lists(st.integers(1, 12)))
def test_without_a_resume_threshold_only_the_batch_size_counts(threshold, loads):
    policy = ThresholdPolicy(3, threshold)
    assert [policy.decode(n).depth > 0 for n in loads] == [n <= threshold for n in loads]


def test_between_the_thresholds_the_mode_stays():
    policy = ThresholdPolicy(3, 8, resume=4)
    modes = [policy.decode(n).depth > 0 for n in (8, 9, 8, 5, 4, 8, 9)]
    assert modes == [True, False, False, False, True, True, False]
    assert not policy.prefill(running=5, admitted=1)


def test_a_server_that_drained_while_off_has_resumed():
    policy = ThresholdPolicy(3, 8, resume=4)
    policy.decode(20)
    assert policy.prefill(running=0, admitted=6)
    assert policy.decode(6).depth == 3


def test_a_refused_live_change_leaves_the_settings():
    switch = Switch(Settings(8, resume=4), {0: 1, 3: 4}, graphs=True)
    for change in (
        {THRESHOLD: 49},
        {THRESHOLD: 3},
        {MAX_BATCH: 64},
        {SCHEDULE: "4:2"},
        {SCHEDULE: 963},
    ):
        with pytest.raises(SettingsError):
            update(switch, change)
    assert switch.settings == Settings(8, resume=4)
    update(switch, {THRESHOLD: 3, RESUME: None})
    assert switch.status()["resume_threshold"] == 3


@pytest.mark.parametrize("change", [{RESUME: 2}, {RESUME: 3}, {THRESHOLD: 9}])
@pytest.mark.parametrize(("earlier", "depth"), [(12, 0), (1, 3)])
def test_a_live_change_keeps_the_mode_between_the_thresholds(change, earlier, depth):
    switch = Switch(Settings(8, resume=2), {0: 1, 3: 4}, graphs=True)
    switch.decode(Load(earlier, earlier))
    update(switch, change)
    assert switch.prefill(Load(5, 6)) == (depth > 0)
    assert switch.decode(Load(6, 6)) == depth
    assert switch.decode(Load(2, 2)) == 3


@pytest.mark.parametrize("resume", [6, None])
def test_a_live_change_resumes_once_the_load_is_within_the_new_resume_threshold(resume):
    switch = Switch(Settings(8, resume=2), {0: 1, 3: 4}, graphs=True)
    switch.decode(Load(12, 12))
    update(switch, {RESUME: resume})
    assert switch.decode(Load(6, 6)) == 3


@pytest.mark.parametrize("value", ["64", "60", " 128 ", "4", 64])
def test_a_number_is_no_schedule(value):
    with pytest.raises(SettingsError, match=r"is not a batch size and a depth\. For one limit"):
        Settings.parse({SCHEDULE: value})


@pytest.fixture
def launch_with(tmp_path, monkeypatch):
    def launch(config, *flags):
        path = tmp_path / "server.yaml"
        path.write_text(config)
        monkeypatch.setattr(sys, "argv", ["sglang", "serve", "--config", str(path), *flags])

    return launch


def test_a_number_that_yaml_made_is_the_schedule_that_was_typed(launch_with):
    launch_with("tp-size: 2\nspeculative-batch-schedule: 16:3\n")
    settings = Settings.parse({SCHEDULE: "963"})  # as SGLang's loader passes it on
    assert settings.schedule == ((16, 3),)
    with pytest.raises(SettingsError, match="is not a batch size and a depth"):
        settings.updated({SCHEDULE: "963"})


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("speculative-batch-schedule: 64", []),
        ("speculative-batch-schedule: '64'", []),
        ("speculative-batch-schedule: 16:3", []),
        ("speculative-batch-schedule: 1:4", ["--speculative-batch-schedule=64"]),
        ("watchdog-timeout: 1:4", []),
        ("[", []),
        ("", []),
    ],
)
def test_a_config_file_excuses_no_other_number(launch_with, config, flags):
    launch_with(config, *flags)
    with pytest.raises(SettingsError, match="'64' is not a batch size and a depth"):
        Settings.parse({SCHEDULE: "64"})


fields = st.integers(0, 65535)
codes = st.integers(0, 9)


@given(
    st.lists(
        st.tuples(st.integers(0, 2**26 - 1), st.builds(Load, fields, fields, codes, st.just(0))),
        min_size=1,
    )
)
def test_ranks_agree_on_the_largest_load_and_keep_their_own_counts(ranks):
    packed = [load.pack(*rank) for rank in ranks]
    assert max(packed) < 2**63
    counts, agreed = load.unpack(packed)
    assert counts == [count for count, _ in ranks]
    assert agreed == tuple(map(max, zip(*(own for _, own in ranks), strict=True)))


def test_control_imports_nothing_heavy_and_nothing_of_ours():
    code = (
        "import importlib, pkgutil, sys, specdial.control as c;"
        "found = pkgutil.iter_modules(c.__path__, 'specdial.control.');"
        "[importlib.import_module(module.name) for module in found];"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "specdial.control.policy" in modules
    assert not {"torch", "sglang"} & set(modules)
    ours = {"control", "numbers", "quoting"}
    assert {m.split(".")[1] for m in modules if m.startswith("specdial.")} == ours
