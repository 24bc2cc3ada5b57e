"""The file of `simulate --trace`, as dashboards and spreadsheets export it."""

import pytest

from specdial import cli
from specdial.errors import SpecdialError
from specdial.tools.simulation import command, engine
from specdial.tools.simulation.recorded import read_loads


@pytest.fixture
def read(tmp_path):
    def run(text):
        (tmp_path / "load.csv").write_text(text, encoding="utf-8")
        return read_loads(tmp_path / "load.csv")

    return run


@pytest.mark.parametrize(
    "text",
    [
        '"Time","sglang:num_running_reqs"\n2026-12-26 23:59:45,2\n2026-12-27 00:00:00,40\n'
        "2026-12-27 00:00:15,4",
        "Time,running\n2026-12-26T09:00:00Z,2\n2026-12-26T10:00:15+01:00,40\n"
        "2026-12-26T09:00:30Z,4",
        "Time,running\n12/26/2026 11:59:45 AM,2\n12/26/2026 12:00:00 PM,40\n"
        "12/26/2026 12:00:15 PM,4",
        "Time,running\n09:00:00,2\n09:00:15,40\n09:00:30,4",
        "Time,running\n12:59:45 pm UTC,2\n13:00:00 PM GMT,40\n2:00:15.0 PM +01,4",
        "Time,running\n1798275600000,2\n1798275615000,40\n1798275630000,4",
        "time (ms),running\n0,2\n15000,40\n30000,4",
        "minutes;requests\n0;2\n0,25;40\n0,5;4",
        "time,running\n0,2.4\n15,39.75\n30,4",
        "requests,seconds\n2,0\n40,15\n4,30",
        "time,running\n30,4\n15,40\n0,2",
        "running time,requests\n0,2\n15,40\n30,4",
        "n,batch_time\n2,0\n40,15\n4,30",
        "requests (1 min average),Zeit (s)\n2,0\n40,15\n4,30",
        "t,users\n0,2\n15,40\n30,4",
        "t,Requests in flight\n0,2\n15,40\n30,4",
        "Time,Value #A\n0,2\n15,40\n30,4",
        "Time,sum by (pod) (vllm:num_requests_running)\n0,2\n15,40\n30,4",
        'Time,"{__name__=""sglang:num_running_reqs"", job=""rate_total""}"\n0,2\n15,40\n30,4',
        "time,failed requests,requests\n0,9,2\n15,9,40\n30,9,4",
        "time,max_running_requests,cumulative running,requests\n0,9,9,2\n15,9,9,40\n30,9,9,4",
        "time,running_and_waiting,requests\n0,9,2\n15,9,40\n30,9,4",
        "time,requests_total,concurrency\n0,9,2\n15,9,40\n30,9,4",
        ",0,2\n,15,40\n,30,4",
        "0,,2\n15,,40\n30,,4",
        ",x,requests\n,0,2\n,15,40\n,30,4",
        "time of day,load\n0,2\n15,40\n30,4",
        "seconds since start of day,load\n0,2\n15,40\n30,4",
        "queued_reqs,running_reqs,time\n9,2,0\n9,40,15\n9,4,30",
    ],
)
def test_columns_go_by_their_headers(read, caplog, text):
    assert read(text) == ([0, 15, 30], [2, 40, 4])
    assert not caplog.text


@pytest.mark.parametrize(
    "text", ['0,2\n10,"1,000"\n20,0', "0\t2.5\n10\t1,000\n20\t0", "0;2,5\n10;1.000\n20;0"]
)
def test_a_thousand_is_read_where_the_file_shows_its_decimal_mark(read, text):
    assert read(text)[1][1] == 1000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seconds\trequests\n0\t2\n10\t1,000\n20\t0", "line 3: 1,000 may mean 1 or 1000"),
        ("time,load\n01/02/2026 09:00,1\n02/02/2026 09:00,0", "the day or with the month"),
        ("time,load\n23:59:50,1\n00:00:05,1", "line 3: the times may pass midnight"),
        ("time,load\n2026-01-31 09:00,1\ntoday 09:00,0", "line 3: expected a time like"),
        ("time,load\n46382.375,1\n46382.5,0", "line 2: .*Name its unit"),
        ("time,running a,running b\n0,1,2\n5,1,2", "cannot tell which .* running requests"),
        ("time,load\n0,1\n5,2\nTotal,3", "line 4: expected a time.*'Total'"),
        ("time,load\n0,1\n5,\n9,0", "line 3: expected a number of requests"),
        ("seconds\trequests\n0\t2\n10\t1.000\n20\t0", "line 3: 1.000 may mean 1 or 1000"),
        ("0;1\n2,500;64\n3,500;0", "line 2: 2,500 may mean 2.5 or 2500.*write 2,5000 here"),
        ("batch,requests\n0,1\n2.5,64\n5,0", "line 1: cannot tell which .* running requests"),
        ("requests,replica\n1,0\n64,1\n0,2", "line 1: cannot tell which .* holds the time"),
        ("Zeit;p99\n0;1\n5;2", "line 1: found .*'p99'.* but no column of the requests"),
        ("time,requests\ns,req/s\n0,1\n5,2", "no column of the requests that run at once"),
        ("Time,Value\n0,2000\n60,8000\n120,9000", "never fall, as if they were a total"),
    ],
)
def test_a_doubt_is_named(read, text, message):
    with pytest.raises(SpecdialError, match=message):
        read(text)


@pytest.mark.parametrize(
    "header",
    [
        *("sglang:num_requests_total", "sglang:gen_throughput", "sglang:num_queue_reqs"),
        *("requests_per_second", "requests/s", "users per min", "total requests", "CPU load"),
        *("rate(sglang:num_running_reqs[1m])", "running_tokens", "active GPUs", "pod-7"),
    ],
)
def test_no_other_figure_is_taken_for_the_running_requests(read, header):
    with pytest.raises(SpecdialError, match=r"line 1: found .*Export sglang:num_running_reqs"):
        read(f"Time,{header}\n0,2\n15,40\n30,4")


@pytest.mark.parametrize(
    "text",
    ["0;1\n2,500;64\n5;0", "0;1\n2.500;64\n5;0", "0\t1\n2,500\t64\n5\t0", "0;1\n2,5000;64\n5;0"],
)
def test_the_order_of_the_times_shows_a_decimal_mark(read, caplog, text):
    assert read(text) == ([0, 2.5, 5], [1, 64, 0])
    assert not caplog.text


def test_the_order_of_the_times_shows_a_thousands_separator(read):
    assert read("0;1\n500;2\n2.500;1.000\n2.600;0") == ([0, 500, 2500, 2600], [1, 2, 1000, 0])


class Started(Exception):
    pass


@pytest.mark.parametrize("whole", [False, True])
def test_a_day_is_played_faster_unless_asked_for_whole(tmp_path, capsys, monkeypatch, whole):
    def stop_at_the_first_run(world):
        raise Started(world)

    monkeypatch.setattr(command, "simulate", stop_at_the_first_run)
    (tmp_path / "day.csv").write_text("".join(f"{60 * n},{n % 50}\n" for n in range(1441)))
    with pytest.raises(Started) as started:
        cli.main(["simulate", "--trace", str(tmp_path / "day.csv"), *["--whole"] * whole])
    (world,) = started.value.args
    usual = engine.World(world.profile, world.trace).duration
    assert world.duration == 86400 if whole else world.duration <= 2 * usual
    assert ("The trace lasts 86,400 s, and is played" in capsys.readouterr().out) != whole
