"""`specdial status` and `set`, against replicas on loopback that hold a real switch."""

import json
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

import specdial
from specdial.control.changes import on_threshold
from specdial.control.load import Load
from specdial.control.reach import Reach
from specdial.control.settings import Settings
from specdial.control.switch import Switch
from specdial.operating import status as status_command
from specdial.operating import values
from support import REPO
from support.live import update
from support.replicas import CHANGE, INFO


@pytest.fixture
def port():
    """Ours, so that nothing else answers on it. It refuses until the test listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def url_of(port):
    return f"http://127.0.0.1:{port.getsockname()[1]}"


def test_status_has_a_row_for_each_rank_of_each_replica(replica, command):
    one, two = replica(), replica(ranks=2, settings=Settings(8, resume=4))
    one.ranks[0].decode(Load(2, 2))
    one.ranks[0].verified(3, [1, 2])
    two.ranks[1].decode(Load(9, 9))
    code, out, err = command("status", one.url.removeprefix("http://"), f"{two.url}/v1/", one.url)
    assert (code, err) == (0, "")
    assert [" ".join(line.split()) for line in out.splitlines()[1:]] == [
        f"{one.url} 0 8 depth 3 2.50 - - 0.0 s - - batch of 2 is within the threshold of 8",
        f"{two.url} 0 8 (resume 4) - - - - 0.0 s - - no decode step yet",
        f"{two.url} 1 8 (resume 4) off - - - 0.0 s - - batch of 9 is above the threshold of 8",
    ]


def with_status(**fields):
    return {INFO: (200, {"internal_states": [{"specdial": fields}]})}


def test_status_shows_gain_time_saved_and_what_the_self_check_dropped(replica, command):
    fields = {"threshold": "auto", "schedule": "4:3", "depth": 2, "estimated_gain": 1.414}
    fields |= {"decode_seconds": 9000, "self_check": "dropped depth 3: why", "reason": "[b]\x1b[2J"}
    fields |= {"seconds_saved_over_plain": 1200, "seconds_saved_over_always_on": -2.5}
    server = replica(fixed=with_status(**fields))
    _, row, note = command("status", server.url)[1].splitlines()
    assert " ".join(row.split()[2:]) == "auto depth 2 - - 1.41x 2.5 h 20 min -2.5 s [b] [2J"
    assert note == f"{server.url}: self-check: dropped depth 3: why"


def test_status_shows_lookups_share_of_the_accepted_tokens(replica, command):
    fields = {"threshold": "auto", "depth": 15, "reason": "why", "lookup": True}
    fields |= {"verified_requests": 10, "accepted_tokens": 40, "lookup_accepted_tokens": 30}
    server = replica(fixed=with_status(**fields))
    header, row = command("status", server.url)[1].splitlines()
    assert (header.split()[4:6], row.split()[5:7]) == (["Accept", "Lookup"], ["5.00", "75%"])


def test_an_idle_servers_last_step_is_shown_as_past(replica, command):
    fields = {"threshold": 8, "resume_threshold": 8, "depth": 3, "requests": 2, "reason": "why"}
    server = replica(fixed=with_status(**fields, idle=True, estimated_gain=1.5))
    row = " ".join(command("status", server.url)[1].splitlines()[1].split()[2:])
    assert row == "8 idle - - - - - - its last step was at depth 3: why"


def test_status_says_when_autos_state_is_not_saved(replica, command):
    server = replica(fixed=with_status(threshold="auto", auto_state="not saved: Disk is full"))
    *_, note = command("status", server.url)[1].splitlines()
    assert note == f"{server.url}: auto's state is not saved: Disk is full"


def test_a_status_from_an_earlier_specdial_is_shown_as_far_as_it_goes(replica, command):
    server = replica(fixed=with_status(threshold=8, resume_threshold=8, depth=0, reason="why"))
    code, out, _ = command("status", server.url)
    assert (code, out.splitlines()[1].split()[2:]) == (0, ["8", "off", *"------", "why"])


@pytest.mark.parametrize("name", [["status"], ["set", "4"]])
@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        ((401, {}), "It answered 401. Give its key with --api-key."),
        ((503, {"detail": "loading\n" * 10_000}), "It answered 503: loading loading"),
        ((404, {}), "It does not answer as an SGLang server does."),
        ((200, b"<html>"), "It does not answer as an SGLang server does."),
        ((200, b"[" * 100_000), "It does not answer as an SGLang server does."),
        ((200, {"internal_states": []}), "It does not answer as an SGLang server does."),
        ((200, {"internal_states": [{}]}), "It runs without specdial."),
    ],
)
def test_a_faulty_replica_is_named_and_the_others_answer(replica, command, name, answer, fault):
    bad, good = replica(fixed={INFO: answer}), replica()
    code, out, err = command(*name, bad.url, good.url)
    assert code == 1
    assert err.startswith(f"specdial: {bad.url}: {fault}")
    assert len(err.splitlines()) == 1
    assert len(err) < 400
    assert good.url in out
    assert CHANGE not in bad.asked


def test_json_has_every_replica_in_order_and_none_of_their_secrets(replica, command, port):
    servers = [replica() for _ in range(20)]
    urls = [url_of(port), *(server.url for server in servers)]
    code, out, err = command("status", "--json", *urls)
    report = json.loads(out)
    assert (code, report["format"], report["ok"]) == (1, 1, False)
    assert [server["url"] for server in report["servers"]] == urls
    down, *up = report["servers"]
    assert (down["ranks"], "cannot be reached" in down["error"]) == ([], True)
    assert all(each["error"] is None and each["ranks"][0]["threshold"] == 8 for each in up)
    assert (urls[0] in err, "secret" in out) == (True, False)


def test_a_replica_that_hangs_is_given_up(command, port):
    port.listen()
    code, _, err = command("status", url_of(port), "--timeout", 0.05)
    assert (code, err) == (1, f"specdial: {url_of(port)}: It gave no reply in 0.05 s.\n")


def test_watch_goes_on_past_a_failure_until_it_is_interrupted(replica, command, monkeypatch):
    server, waits = replica(fixed={INFO: (503, {})}), []

    def sleep(seconds):
        waits.append(seconds)
        server.fixed.clear()
        if len(waits) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(status_command, "time", SimpleNamespace(sleep=sleep))
    code, out, _ = command("status", server.url, "--watch", "--json", "--interval", 7)
    assert [json.loads(line)["ok"] for line in out.splitlines()] == [False, True]
    assert (code, waits) == (130, [7, 7])


@pytest.mark.parametrize(
    ("arguments", "shown", "settings"),
    [
        (["0"], "0", Settings(0)),  # below the resume threshold that it replaces
        (["16", "--resume", "12"], "16 (resume 12)", Settings(16, 12)),
        (["Off"], "0", Settings(0)),
        (["on"], "on, up to 48 requests", Settings(48)),
        (["AUTO"], "auto", Settings(auto=True)),
        (["4:3, 16:1"], "4:3,16:1", Settings(schedule=((4, 3), (16, 1)))),
    ],
)
def test_set_changes_every_rank_and_says_what_it_replaced(
    replica, command, arguments, shown, settings
):
    one, two = (replica(ranks=ranks, settings=Settings(8, resume=4)) for ranks in (1, 2))
    code, out, err = command("set", *arguments, one.url, two.url)
    assert (code, err) == (0, "")
    assert out.splitlines() == [f"{each.url}: 8 (resume 4) -> {shown}" for each in (one, two)]
    assert [rank.settings for rank in (*one.ranks, *two.ranks)] == [settings] * 3


def test_on_reaches_as_far_as_each_servers_graphs(replica, command):
    small, large, older = replica(), replica(settings=Settings(8, max_batch=128)), replica()
    older.fixed.update(with_status(threshold=8))
    code, _, err = command("set", "on", small.url, large.url, older.url)
    assert [each.ranks[0].settings.threshold for each in (small, large)] == [48, 128]
    assert (code, CHANGE in older.asked) == (1, False)
    assert f"{older.url}: Its specdial is too old" in err


@pytest.mark.parametrize(
    ("settings", "options", "threshold"),
    [
        (Settings(8), {"graphs": False}, 256),
        (Settings(8, max_batch=512), {"graphs": True}, 256),
        (Settings(8, max_batch=20), {"graphs": False}, 20),
        (Settings(schedule=((4, 3), (96, 1))), {"graphs": True}, 48),
        (
            Settings(auto=True),
            {"graphs": True, "reach": Reach({1: 200, 3: 90}, {1: 99, 3: 64})},
            64,
        ),
    ],
)
def test_on_is_a_threshold_that_the_server_takes(settings, options, threshold):
    switch = Switch(settings, {0: 1, 1: 2, 3: 4}, **options)
    assert on_threshold(switch, 256) == threshold
    update(switch, values.changes(Settings(threshold)))
    assert switch.decode(Load(threshold, threshold)) == 3


def test_a_refusal_gives_the_servers_reason_and_the_others_are_changed(replica, command):
    small, large = replica(), replica(settings=Settings(8, max_batch=128))
    closed = replica(fixed={CHANGE: (403, {})})
    code, out, err = command("set", 100, small.url, large.url, closed.url, "--json")
    assert code == 1
    assert f"{small.url}: It refused: Speculative graphs were captured for up to 48" in err
    assert f"{closed.url}: It answered 403. It takes changes only if it was started with" in err
    changed = json.loads(out)["servers"][1]
    assert (changed["before"], changed["ranks"][0]["threshold"]) == ("8", 100)
    assert small.ranks[0].settings.threshold == 8


def test_a_change_that_does_not_read_back_is_a_failure(replica, command, monkeypatch):
    monkeypatch.setattr(values, "CONFIRM_SECONDS", 0)
    server = replica(fixed={CHANGE: (200, [True])})
    code, out, err = command("set", 4, server.url)
    assert (code, out) == (1, "")
    assert "It took the change to 4, but rank 0 reads 8." in err


def test_each_route_gets_its_own_key(replica, command, monkeypatch):
    both = replica(keys={INFO: "read", CHANGE: "write"})
    assert (
        "Give its key with --admin-api-key" in command("set", 4, both.url, "--api-key", "read")[2]
    )
    monkeypatch.setenv("SPECDIAL_ADMIN_API_KEY", "write\r\n")
    assert command("set", 4, both.url, "--api-key", "read")[0] == 0
    assert command("set", 4, replica(keys={INFO: "write", CHANGE: "write"}).url)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eight", "{url}"], "'eight' is not a setting. Give a threshold such as 8"),
        (["-1", "{url}"], "'-1' is not a setting"),
        (["9" * 5000, "{url}"], "is not a setting"),
        (["16:1,4:3", "{url}"], "batch size 4 is out of order"),
        (["4", "{url}", "--resume", "5"], "Resume at 4 requests or fewer, not at 5"),
        (["auto", "{url}", "--resume", "5"], "Only a threshold has a resume threshold"),
        (["on", "{url}", "--resume", "5"], "Only a threshold has a resume threshold"),
        (["4", "{url}", "{url},{url}"], "URL 2 must look like"),
        (["4", "{url}", "ftp://{host}"], "URL 2 must look like"),
        (["4", "{url}", "http://me:secret@{host}"], "URL 2 must look like"),
        (["4", "{url}", "--api-key", "a\nsecret"], "A key must be one line of ASCII"),
    ],
)
def test_bad_input_is_refused_before_any_server_is_asked(replica, command, arguments, message):
    server = replica()
    places = {"url": server.url, "host": server.url.removeprefix("http://")}
    code, _, err = command("set", *(argument.format(**places) for argument in arguments))
    assert (code, server.asked) == (1, [])
    assert message in err
    assert "secret" not in err
    assert len(err) < 300


@pytest.mark.parametrize(
    ("url", "key", "message"),
    [
        ("{host}", "secret\r\n", "runs without specdial"),  # so the key was taken
        ("{host}", "a\nsecret", "A key must be one line of ASCII"),
        ("http://:secret@{host}", "", "--url must look like"),
    ],
)
def test_bench_reads_urls_and_keys_in_the_same_way(replica, command, tmp_path, url, key, message):
    server = replica(keys={INFO: "secret"}, fixed={INFO: (200, {})})
    url = url.format(host=server.url.removeprefix("http://"))
    (tmp_path / "p.txt").write_text("A prompt")
    files = ["--prompts", tmp_path / "p.txt", "--out", tmp_path / "r.json"]
    code, out, err = command("bench", *files, "--url", url, "--api-key", key)
    assert (code, message in err, "secret" in out + err) == (1, True, False)


@pytest.mark.parametrize("resume", ["four", -1, 2.5])
def test_a_resume_threshold_from_python_must_be_a_count(resume):
    assert values.parse(8, "4") == Settings(8, 4)
    with pytest.raises(ValueError, match="resume must be a whole number"):
        values.parse(8, resume)


def test_the_version_is_the_packages(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capsys.readouterr().out == f"specdial {specdial.__version__}\n"


def test_importing_specdial_needs_only_the_standard_library():
    code = "import specdial.cli; print(*specdial.__all__)"
    command = [sys.executable, "-S", "-c", code]
    names = subprocess.check_output(command, cwd=REPO / "overlay", text=True).split()
    assert {"get_status", "set_policy"} <= set(names)
    assert all(callable(getattr(specdial, name)) for name in names)
