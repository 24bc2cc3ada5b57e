"""scripts/demo, as a user runs it."""

import re
import signal
import subprocess

import psutil
import pytest

from support import RELEASE, REPO, since

pytestmark = pytest.mark.once


def start():
    command = [REPO / "scripts" / "demo", "--release", RELEASE]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def read_until(demo, text):
    """Returns the output so far, and every process that the demo has started."""
    output = ""
    while text not in output:
        line = demo.stdout.readline()
        assert line, output
        output += line
    return output, psutil.Process(demo.pid).children(recursive=True)


def assert_all_end(processes):
    assert len(processes) >= 2
    _, alive = psutil.wait_procs(processes, timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.full
def test_the_demo_switches_and_matches_plain_decoding():
    with start() as demo:
        output, servers = read_until(demo, "tok/s")
        output += demo.stdout.read()
    assert demo.returncode == 0, output
    assert re.search(
        r" 1  # +speculating +\d\.\d\d.* 16  #{16} +plain.* 1  # +speculating", output, re.S
    )
    answers = 16 + since("1.0.1")
    assert f"{answers} of {answers} answers are identical" in output
    if since("1.0.1"):
        looked_up, accepted = re.search(r"Lookup proposed (\d+) of the (\d+)", output).groups()
        assert int(looked_up) > int(accepted) / 2
    assert_all_end(servers)


@pytest.mark.parametrize(
    "stop", [pytest.param(signal.SIGINT, marks=pytest.mark.full), signal.SIGKILL]
)
def test_a_stopped_demo_leaves_no_process(stop):
    with start() as demo:
        read_until(demo, "Starting with")
        while len(servers := psutil.Process(demo.pid).children(recursive=True)) < 4:
            assert demo.poll() is None
        demo.send_signal(stop)
        assert "Traceback" not in demo.stdout.read()
    assert_all_end(servers)
