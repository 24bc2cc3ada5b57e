"""The names that the manual has shown, on which users' scripts and dashboards depend.

Add what the manual gains. Take a name out only with an upgrade step in the changelog.
"""

import argparse
import re

import pytest

import specdial
from specdial import cli
from support import manual
from support.runs import ALWAYS, THRESHOLD, prompts, run, wave

SERVER_FLAGS = """
    disable-batch-threshold resume-batch-threshold batch-schedule max-batch-size auto-state config
    skip-draft-check skip-self-check
"""
COMMANDS = {
    "apply-patches": "python source check revert dry-run allow-untested",
    "doctor": "json gpu",
    "status": "api-key admin-api-key router-key timeout json watch interval",
    "set": "api-key admin-api-key router-key timeout json resume",
    "draft check": "target revision release context-length algorithm json",
    "draft convert": "target revision release context-length dismiss vocab",
    "draft vocab": "target revision draft out size misses json",
    "gpu-check": "target draft shape device backend worker in-turn pairs batch-sizes report",
    "bench": """
        prompts sample url api-key admin-api-key variants parts loads trace rate arrivals rate-scale
        arrival-seconds pairs seconds trace-seconds answers warm-up tokens ignore-eos temperature
        auto-defaults in-turn side-by-side out plot report
    """,
    "simulate": "profile bench load trace arrivals rate-scale whole seeds noise plot",
    "drift": "table",
    "refresh-patches": "pristine edited new",
}
FUNCTIONS = "get_status set_policy async_get_status async_set_policy"
STATUS_FIELDS = """
    version release method worker threshold resume_threshold schedule held_back auto_state
    speculating depth requests reason estimated_gain decode_seconds seconds_saved_over_plain
    seconds_saved_over_always_on self_check off_step draft_upkeep draft_upkeep_reason
    speculative_steps plain_steps switches plain_graph_steps fill_graph_steps draft_forwards
    filled_tokens caught_up_tokens verified_requests accepted_tokens on_threshold dp_rank
"""
# Each has its labels, beside SGLang's own.
METRICS = {
    **dict.fromkeys(("verified_requests_total", "accepted_tokens_total", "switches_total"), ""),
    **dict.fromkeys(("decode_steps_total", "decode_seconds_total"), "depth reason"),
    **dict.fromkeys(("saved_seconds_total", "lost_seconds_total"), "over"),
    **dict.fromkeys(("speculating", "depth", "estimated_gain", "accept_length"), ""),
    "steps_total": "mode",
    "setting_changes_total": "",
    "setting": "setting",
    "self_check": "result",
}


def lacking(names, found, prefix=""):
    return [prefix + name for name in names.split() if prefix + name not in found]


@pytest.mark.once
@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_takes_its_options(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command.split(), "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    assert not lacking(COMMANDS[command], re.findall(r"--[\w-]+", usage), "--")


@pytest.mark.once
def test_python_has_its_functions():
    assert all(callable(getattr(specdial, name)) for name in FUNCTIONS.split())


@pytest.mark.once
def test_the_manual_has_each_flag_option_and_function():
    text = "\n".join(page.read_text() for page in manual.PAGES if page.name != "CHANGELOG.md")
    words = re.findall(r"[\w-]+", text)
    assert not lacking(SERVER_FLAGS, words, "--speculative-")
    assert not lacking(" ".join(COMMANDS.values()), words, "--")
    assert not lacking(FUNCTIONS, words)


def test_the_server_takes_its_flags():
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert not lacking(SERVER_FLAGS, parser._option_string_actions, "--speculative-")


def test_a_server_shows_its_status_fields_and_metrics(tiny):
    server = tiny.shared("overlap")
    for threshold in (0, ALWAYS, THRESHOLD):  # An estimate is shown once both modes are timed.
        run(server, wave(prompts(5)), threshold)
    assert not lacking(STATUS_FIELDS, server.status())
    assert manual.names("docs/operating.md", "Field") == set(server.status())
    shown = dict(re.findall(r"^sglang:specdial_(\w+)\{(.*)\}", server.call("/metrics"), re.M))
    assert not lacking(" ".join(METRICS), shown)
    for name, labels in METRICS.items():
        assert not lacking(labels, re.findall(r'(\w+)="', shown[name])), name
