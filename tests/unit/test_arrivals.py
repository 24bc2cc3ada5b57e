"""Traces of arrivals, and the simulated server of requests."""

import json
import random
import re
from dataclasses import replace

import pytest

from specdial import cli
from specdial.control.settings import Settings
from specdial.errors import SpecdialError
from specdial.files.arrivals import Arrival, faster, read_arrivals, sampled
from specdial.tools.simulation import replay
from specdial.tools.simulation.profiles import MIXTURE, PROFILES
from specdial.tools.simulation.queueing import serve
from specdial.tools.simulation.server import Server

HEADER = "timestamp,input_length,output_length\n"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE += "2023-11-16 23:59:59.2500000,40,3\n2023-11-17 00:00:01.7500000,7,1\n"
MOONCAKE = [
    {"timestamp": 500, "input_length": 40, "output_length": 3, "hash_ids": [0]},
    {"timestamp": 3000, "input_length": 7, "output_length": 1, "hash_ids": []},
]
EAGLE3 = PROFILES["h100-eagle3"]


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "trace").write_bytes(text.encode(encoding))
    return tmp_path / "trace"


def poisson(count, rate, prompt=300, output=100):
    rng, now, arrivals = random.Random(0), 0, []
    for _ in range(count):
        arrivals.append(Arrival(now, prompt, rng.randint(2, 2 * output)))
        now += rng.expovariate(rate)
    return arrivals


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "2023 trace\n" + AZURE,
        AZURE.replace("\n", "\r\n") + ",,\r\n\r\n",
        "sep=;\n" + AZURE.replace(",", ";").replace(".", ","),
        AZURE.replace(",", "\t").replace("00000\t", "+00:00\t"),
        'output length, Note ,Input Length,timestamp\n1,"a,b",7,2500\n3,,40.0,0',
        "timestamp (s),input_length,output_length\n1,40,3\n3.5,7,1",
        HEADER + "1798275600,40,3\n1798275602.5,7,1",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,A,40,3,43\n7.5,A,7,1,8",
        "Timestamp,Elapsed time,Request tokens,Response tokens\n5,9,40,3\n7.5,9,7,1",
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,40,3\n2.5,7,1",
        "arrival_timestamp,batch_size,prompt_size,token_size\n0,1,40,3\n2.5,1,7,1",
        "timestamp_start_unix_ms,input_tokens,output_tokens\n0,40,3\n2500,7,1",
        "Time\ncreated,prompt_tokens,completion_tokens\n1798275600,40,3\n1798275602.5,7,1",
        "time," + HEADER + "9,0,40,3\n9,2500,7,1",
        "\n".join(map(json.dumps, MOONCAKE)),
        json.dumps(MOONCAKE[::-1], indent=2),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    assert read_arrivals(written(tmp_path, text, encoding)) == [(0, 40, 3), (2.5, 7, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no requests"),
        (HEADER, "holds no requests"),
        ("0,1\n5,2", "no header with a known column"),
        ("0,1,1\n" + HEADER, "line 1: a row above the header"),
        (AZURE + "noon,1,1", "line 4: expected a time"),
        (AZURE + "1700000000,1,1", "line 4: expected a time like 2026.*not '1700000000'"),
        (AZURE.partition("\n")[0] + "\n45246.76,1,1", "line 2: .*Name its unit in the header"),
        (HEADER + "23:59:59,1,1\n00:00:01,1,1", "line 3: the times may pass midnight"),
        (HEADER.replace(",", ";") + "0;4.000;1", "line 2: 4.000 may mean 4 or 4000"),
        (HEADER + "inf,1,1", "line 2: expected a time"),
        (HEADER + "0,1,-1", "line 2: expected a whole number"),
        (HEADER + "0,1," + "9" * 5000, "line 2: expected a whole number.{0,90}$"),
        (HEADER + "0,1", "line 2: a length is missing"),
        (HEADER + "0,1,200,5", "line 2: more cells"),
        (HEADER + "0,1,1\n1e18,1,1", "more than a year"),
        ('{"timestamp": 0}', "line 1: the prompt's length is missing"),
        (HEADER + "0,2.000,1", "line 2: 2.000 may mean 2 or 2000.*write 2.0000 here"),
        ('{"timestamp": 0, "input_length": 4.808, "output_length": 1}', "expected a whole number"),
        ("time,isl,osl\n0,1,1\n5,1,1", "whether 'time', which spans 5, counts seconds"),
        ("time_s,created,isl,osl\n0,0,1,1", "which of .*'time_s', 'created'.* is the time"),
        ("timestamp_s," + HEADER + "0,0,1,1", "cannot tell which of .* is the time"),
        (AZURE + "2023-11-17 00:00:03+01:00,1,1", "line 4: only some times have a zone"),
        ("[3]", "item 1: expected an object"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_trace_is_named(tmp_path, text, message):
    with pytest.raises(SpecdialError, match=message):
        read_arrivals(written(tmp_path, text))


def mooncakes_keys(tmp_path, gap, time="timestamp", **others):
    rows = [{time: gap * n, "input_length": 9, "output_length": 5, **others} for n in range(101)]
    return written(tmp_path, "\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize(
    ("gap", "keys", "span"),
    [
        (0.503, {"chat_id": 1, "parent_chat_id": -1}, 50.3),
        (2, {"chat_id": 1, "parent_chat_id": -1}, 200),
        (300, {"hash_ids": [1]}, 30),
        (20, {}, 2),
        (300.5, {}, 30.05),
        (0.5, {"time": "timestamp_s"}, 50),
        (2, {"time": "timestamp_ms"}, 0.2),
    ],
)
def test_mooncakes_keys_count_seconds_in_bailians_traces(tmp_path, caplog, gap, keys, span):
    assert read_arrivals(mooncakes_keys(tmp_path, gap, **keys))[-1].seconds == span
    assert not caplog.text


@pytest.mark.parametrize(
    ("gap", "keys"), [(0.503, {}), (20.5, {}), (1, {"hash_ids": [1]}), (503, {"parent_chat_id": 1})]
)
def test_times_that_do_not_bear_out_their_layouts_unit_are_refused(tmp_path, gap, keys):
    with pytest.raises(SpecdialError, match=r"line 1: cannot tell .*timestamp_s or timestamp_ms"):
        read_arrivals(mooncakes_keys(tmp_path, gap, **keys))


@pytest.mark.parametrize("rows", ["0;4.808;2.000", "0\t4,808\t2,000", '0,"4,808",2000'])
def test_a_length_is_whole_so_its_mark_may_only_be_for_thousands(tmp_path, rows):
    header = HEADER.replace(",", rows[1])
    assert read_arrivals(written(tmp_path, header + rows)) == [(0, 4808, 2000)]


def test_a_failed_request_of_burstgpt_takes_only_its_prefill(tmp_path):
    text = "Timestamp,Request tokens,Response tokens\n5,40,0\n6,0,0\n9,7,4"
    arrivals = read_arrivals(written(tmp_path, text))
    assert arrivals == [(0, 40, 0), (1, 0, 0), (4, 7, 4)]
    served = serve(Server(EAGLE3, Settings(0)), arrivals)
    assert (served.tokens, len(served.steps)) == (4, 3)


def test_a_file_named_as_json_gets_the_error_of_json(tmp_path):
    (tmp_path / "a.jsonl").write_text("# from Monday\n" + json.dumps(MOONCAKE[0]))
    with pytest.raises(SpecdialError, match=r"line 1: not valid JSON .* Mend the line\.$"):
        read_arrivals(tmp_path / "a.jsonl")


def test_a_sample_keeps_the_rate_and_a_scale_changes_it():
    arrivals = poisson(50_000, rate=10)
    sample = sampled(arrivals, 0.1)
    assert len(sample) == 5000
    assert sample == sorted(sample)
    assert sample[-1].seconds == pytest.approx(500, rel=0.05)
    assert faster(sample, 4)[-1].seconds == sample[-1].seconds / 4


def test_a_lone_request_takes_its_prefill_and_its_steps():
    served = serve(Server(EAGLE3, Settings(0)), [Arrival(0, 10_000, 11)])
    prefill = EAGLE3.prefill_seconds(8192) + EAGLE3.prefill_seconds(1808)
    step = EAGLE3.seconds(0, 1, 10_005)
    assert (served.tokens, len(served.steps)) == (11, 10)
    assert served.time_per_token(50) == pytest.approx(step, rel=1e-3)
    assert served.seconds == pytest.approx(prefill * 1.012 + 10 * step, rel=1e-3)


def test_requests_queue_for_the_cap_and_for_the_kv_pool():
    server = Server(EAGLE3)
    for prompt, most in ((10, 512), (99_980, server.kv_tokens // 100_000)):
        served = serve(server, [Arrival(0, prompt, 20)] * (most + 5))
        assert max(requests for _, requests, _, _ in served.steps) == most
        assert served.tokens == 20 * (most + 5)


def test_a_faster_server_has_fewer_requests_at_once():
    def mean_batch(threshold):
        steps = serve(Server(EAGLE3, Settings(threshold)), poisson(300, rate=10)).steps
        return sum(requests * seconds for _, requests, _, seconds in steps) / steps[-1][0]

    assert mean_batch(512) < 0.7 * mean_batch(0)


def test_acceptance_differs_by_request_and_a_batch_is_padded():
    server = Server(replace(EAGLE3, per_kv_token=0), Settings(512))
    apart = [Arrival(100 * index, 10, 2000) for index in range(20)]
    times = serve(server, apart).token_seconds
    assert max(times) > 1.2 * min(times)
    assert server.seconds(3, 33, 1) == server.seconds(3, 40, 1) > server.seconds(3, 32, 1)


def test_a_mixtures_gain_dips_and_comes_back():
    assert MIXTURE.gain(4) < MIXTURE.gain(1) < MIXTURE.gain(64)


@pytest.mark.slow
def test_auto_matches_the_best_threshold_where_the_load_crosses_over():
    arrivals = poisson(1500, rate=60)
    runs = replay.compare(PROFILES["b200-gsm8k-10"], arrivals, noise=0.2)
    best = runs.fixed[runs.best]
    assert runs.auto.throughput >= 0.995 * best.throughput
    assert runs.auto.time_per_token(99) <= 1.05 * best.time_per_token(99)


def test_the_command_reports_warns_and_draws(tmp_path, capsys):
    rows = (f"{1000 * each.seconds},{each.prompt},{each.output}" for each in poisson(200, rate=5))
    trace, plot = written(tmp_path, HEADER + "\n".join(rows)), tmp_path / "trace.png"
    flags = ["--arrivals", str(trace), "--rate-scale", "1", "100", "--plot", str(plot)]
    assert cli.main(["simulate", *flags]) == 0
    output, warnings = capsys.readouterr()
    quiet, busy = re.findall(r" auto +([\d,.]+) +([\d.]+) +([\d.]+)", output)
    assert float(busy[0].replace(",", "")) > 5 * float(quiet[0])
    assert float(busy[2]) >= float(busy[1]) > float(quiet[1])
    assert warnings.count("was measured up to 64 requests, and is extrapolated") == 1
    assert plot.read_bytes().startswith(b"\x89PNG")
