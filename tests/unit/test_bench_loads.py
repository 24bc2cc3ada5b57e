"""The loads that `specdial bench` makes, against a mock server. No test depends on a speed."""

import itertools
import json
import statistics
import sys
import threading
from types import SimpleNamespace

import pytest

from specdial import cli
from specdial.errors import SpecdialError
from specdial.files import Conversation
from specdial.files.arrivals import Arrival
from specdial.operating.client import RequestError
from specdial.tools.bench import bursts, plot, schedules, targets, timeline, workload
from specdial.tools.bench.results import Result
from specdial.tools.bench.rounds import Rounds
from specdial.tools.bench.traffic import Request, Traffic
from support.mock_server import PREFILL, ROOM, STEP, MockServer, MockTokenizer

ANSWER = PREFILL + 5 * STEP  # seconds for the six tokens of a mock's answer


def traffic_of(server, tokens=100):
    prompts = ([number] for number in itertools.count())
    return Traffic(server, server, prompts, {"max_new_tokens": tokens}, server.clock)


def text_of(request):
    return "".join(map(chr, request.tokens))


def test_a_burst_counts_prefill_and_every_answer_to_its_end():
    server = MockServer()
    figures = bursts.whole(traffic_of(server), 1, [[1], [2], [3]])
    assert figures["rate"] == round(6 / ANSWER, 3)
    assert figures["decode_rate"] == 1 / STEP
    assert figures["latency_ms"] == [1000 * ANSWER] * 3
    assert figures["ttft_ms"] == [1000 * PREFILL] * 3
    assert [request.ended for request in server.requests] == ["stop"] * 3
    assert (server.most_running, figures["held"], figures["cut"]) == (1, 1, 0)


def test_short_answers_lower_the_load_that_is_held():
    prompts = [Request([1], {"max_new_tokens": 1}), Request([2])]
    figures = bursts.whole(traffic_of(MockServer()), 2, prompts)
    assert figures["held"] == round((PREFILL + ANSWER) / ANSWER, 2)
    assert (figures["rate"], figures["cut"], figures["running"]) == (7 / ANSWER, 1, 2)


def test_clients_share_a_queue_and_never_exceed_the_load():
    server = MockServer()
    bursts.whole(traffic_of(server), 4, [[number] for number in range(13)])
    assert sorted(request.tokens[0] for request in server.requests) == list(range(13))
    assert server.most_running == 4


def test_an_idle_hour_between_arrivals_is_counted_and_not_waited_for():
    figures = bursts.scheduled(traffic_of(MockServer()), [(0, [1]), (3600, [2])])
    assert figures["latency_ms"] == [1000 * ANSWER] * 2
    assert figures["rate"] == round(12 / (3600 + ANSWER), 3)
    assert figures["speed"] == round(6 / ANSWER, 4)


def test_an_arrival_that_waits_in_the_client_is_timed_from_when_it_was_due(monkeypatch):
    monkeypatch.setattr(bursts, "MOST_OPEN", 1)
    figures = bursts.scheduled(traffic_of(MockServer()), [(0, [1]), (0, [2])])
    assert figures["latency_ms"] == [1000 * ANSWER, 2000 * ANSWER]


def test_an_arrival_does_not_wait_for_an_earlier_answer():
    server, both = MockServer(), threading.Barrier(2, timeout=60)
    stock = server.stream
    server.stream = lambda body: (both.wait(), stock(body))[1]
    assert len(bursts.scheduled(traffic_of(server), [(0, [1]), (0, [2])])["latency_ms"]) == 2


def test_a_refused_request_stops_the_burst_with_the_servers_reason():
    def refuse(body):
        raise RequestError("mock", 400, "top_p must be in (0, 1]")

    server = MockServer()
    server.stream = refuse
    with pytest.raises(SpecdialError, match="top_p must be in"):
        bursts.whole(traffic_of(server), 2, [[1], [2]])


def test_a_trace_is_quiet_for_as_long_as_it_is_busy_and_drops_no_request(monkeypatch):
    monkeypatch.setattr("specdial.tools.bench.traffic.SLOWEST", 10**6)
    server = MockServer(pause=0.001)
    server.clock = lambda: server.time / 1000  # a wait first lasts its seconds by the wall's clock
    figures = bursts.trace(traffic_of(server), 1, 4, 0.02, [[-1]] * 6)
    before, during, after = (end - start for start, end, _ in figures["phases"])
    assert before + after >= during - 1e-6 > 0
    assert figures["rate"] == pytest.approx(statistics.fmean(figures["halves"]), abs=1e-3)
    assert {request.ended for request in server.requests} == {"stop"}
    assert sum(request.tokens == [-1] for request in server.requests) == 6


def test_poisson_arrivals_have_the_rate_and_exponential_gaps():
    times = schedules.poisson(50, 200, 0)
    gaps = [after - before for before, after in itertools.pairwise(times)]
    assert statistics.fmean(gaps) == pytest.approx(1 / 50, rel=0.03)
    assert statistics.stdev(gaps) == pytest.approx(1 / 50, rel=0.05)
    assert times == schedules.poisson(50, 200, 0) != schedules.poisson(50, 200, 1)
    assert schedules.poisson(0.001, 1, 0) == [0]


def test_rounds_replay_stretches_from_all_over_a_long_file():
    arrivals = [Arrival(seconds, seconds, 1) for seconds in range(100)]
    assert schedules.stretch(arrivals, 2, 1.5, 3, 4) == [(0, 75, 1), (0.5, 76, 1), (1, 77, 1)]
    assert schedules.stretch(arrivals, 1, 100, 3, 4) == arrivals


def test_a_prompt_is_given_the_arrivals_length_and_keeps_its_end():
    requests = itertools.cycle([Request([1, 2, 3], {"top_p": 0.5, "stop": ["."]}), Request([4, 5])])
    made = schedules.with_lengths(Arrival(0, 4, 9), requests)
    assert made.tokens == [5, 1, 2, 3]
    assert made.sampling == {"top_p": 0.5, "max_new_tokens": 9, "ignore_eos": True}


def test_what_cannot_be_replayed_is_counted_and_tool_calls_become_objects():
    question = {"role": "user", "content": "Q"}
    call = {"function": {"name": "f", "arguments": '{"city": 1}'}}
    turns = [question, {"role": "assistant", "content": "", "tool_calls": [call]}]
    turns += [{"role": "tool", "content": "T"}, question]
    given = [Conversation(turns, {}, [{}]), Conversation(turns, {})]
    given += [workload.as_conversation("x" * 200)]
    notes = []
    (request,) = workload.encode(MockTokenizer(), given, 8, 100, notes)
    assert text_of(request) == "<user>Q<assistant><tool>T<user>Qcity<assistant>"
    assert notes == [
        "1 prompts are left out: they overrun the context.",
        "1 prompts are left out. The chat template says: A tool answered, but there are no tools.",
    ]
    with pytest.raises(SpecdialError, match="takes no prompt: A tool answered"):
        workload.encode(MockTokenizer(), given[1:2], 8, 100, [])


def test_the_marked_modes_follow_the_steps_and_ignore_a_single_trial():
    counts = [(0, 0, 0), (9, 0, 3), (9, 0, 3), (10, 9, 5), (10, 19, 0), (19, 20, 2)]
    readings = [
        (10 + second, {"speculative_steps": on, "plain_steps": off, "depth": depth})
        for second, (on, off, depth) in enumerate(counts)
    ]
    assert plot.spells(timeline.modes(readings, 10)) == [(0, 1, 3), (1, 4, 0), (4, 5, 2)]
    assert timeline.modes([(0, {}), (1, {})], 0) == []


def test_a_lasting_change_of_depth_is_marked():
    modes = [[second, 1, depth] for second, depth in enumerate([3, 3, 3, 5, 3, 1, 1, 1, 0, 1], 1)]
    assert plot.spells(modes) == [(0, 5, 3), (5, 10, 1)]


def test_the_drawn_load_does_not_dip_between_a_clients_answers():
    changes = [[0, 1], [1, 2], [1, 3], [2, 2], [2.001, 3], [4, 1], [5, 0]]
    assert plot.lasting(changes) == [[0, 1], [1, 3], [2.001, 3], [4, 1], [5, 0]]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """The whole command, with the mock as the server of --url."""
    server = MockServer(pause=0.0005)
    loader = SimpleNamespace(from_pretrained=lambda *_, **__: MockTokenizer())
    fake = SimpleNamespace(AutoTokenizer=loader, __spec__=object())
    monkeypatch.setitem(sys.modules, "transformers", fake)
    monkeypatch.setattr(targets, "Client", lambda *_, **__: server)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("One\nTwo\nThree")

    def run(arguments, draws=False):
        if not draws:
            monkeypatch.setattr(plot, "draw", lambda *_: "")
        usual = "--url mock --prompts p.txt --out r.json --pairs 2 --warm-up 0 --tokens 8 --loads 4"
        assert cli.main(["bench", *usual.split(), *arguments.split()]) == 0
        written = json.loads((tmp_path / "r.json").read_text())
        assert Result.read(tmp_path / "r.json").bursts == written["bursts"]
        return written

    run.server = server
    return run


def test_prompts_are_uncached_even_when_they_repeat_unless_that_is_asked_for(bench, capsys):
    result = bench("--parts sweep cached --answers 2 --variants off control")
    assert {len(burst["latency_ms"]) for burst in result["bursts"]} == {8}
    shares = {(b["part"], b["cached_tokens"] / b["prompt_tokens"]) for b in result["bursts"]}
    assert shares == {("sweep", 0), ("cached", 1)}
    compared = [
        (r["part"], r["variant"], r["over"], r["pairs"]) for r in result["summary"]["ratios"]
    ]
    assert compared == [("sweep", "control", "off", 2), ("cached", "control", "off", 2)]
    assert "100% of prompt tokens in the cached part" in capsys.readouterr().out


def test_the_seconds_give_every_variant_the_same_number_of_answers(bench, monkeypatch):
    monkeypatch.setattr(Rounds, "_time_an_answer", lambda *_: 2)
    result = bench("--parts sweep --seconds 6 --variants off on")
    assert {len(burst["latency_ms"]) for burst in result["bursts"]} == {3 * 4}


def test_a_conversation_is_replayed_with_its_sampling_settings(bench, tmp_path, capsys):
    turns = [("system", "S"), ("user", "hi"), ("assistant", "A"), ("user", "Q"), ("assistant", "B")]
    messages = [{"role": role, "content": content} for role, content in turns]
    rows = [{"messages": messages, "temperature": 0.7, "frequency_penalty": 0.2, "max_tokens": 3}]
    rows += [{"prompt": "P", "max_tokens": 999}]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    bench("--prompts log.jsonl --parts sweep --answers 1 --variants off --temperature 0.1")
    sent = {text_of(request): request.sampling for request in bench.server.requests[-4:]}
    own = {"temperature": 0.7, "frequency_penalty": 0.2, "max_new_tokens": 3, "ignore_eos": False}
    assert sent == {
        "<system>S<user>hi<assistant>A<user>Q<assistant>": own,
        "<user>P<assistant>": {"temperature": 0.1, "max_new_tokens": 8, "ignore_eos": False},
    }
    assert "2 of 2 prompts have sampling settings of their own" in capsys.readouterr().out


def test_arrivals_are_replayed_with_their_lengths_and_rates_with_the_prompts(
    bench, tmp_path, capsys
):
    rows = [(0, 50, 9), (600_000, 5, 2), (1_200_000, 9000, 3)]
    names = ("timestamp", "input_length", "output_length")
    lines = (json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    result = bench("--arrivals a.jsonl --rate 0.002 --arrival-seconds 1500 --variants off on")
    sent = [(len(r.tokens), r.sampling["max_new_tokens"]) for r in bench.server.requests[-3:]]
    assert sent == [(50, 9), (5, 2), (ROOM - schedules.MARGIN - 3, 3)]
    assert {(b["part"], b["load"]) for b in result["bursts"]} == {("rate", 0.002), ("arrivals", 1)}
    for burst in result["bursts"]:
        due = schedules.poisson(0.002, 1500, burst["round"]) if burst["part"] == "rate" else rows
        assert len(burst["latency_ms"]) == len(due)
    printed = capsys.readouterr().out
    assert "2 of 6 arrivals are shortened" in printed
    assert cli.main(["bench", "--report", "r.json"]) == 0
    assert capsys.readouterr().out.strip() in printed


def test_the_plots_have_latency_and_the_mode_and_a_skipped_part_is_named(bench, tmp_path, capsys):
    parts = "--parts sweep timeline hover resume --trace 1 4 --trace-seconds 0.02 --answers 1"
    result = bench(f"{parts} --variants auto off --plot a.svg", draws=True)
    assert "ms to the first token" in (tmp_path / "a.svg").read_text()
    assert "auto: o" in (tmp_path / "a-timeline.svg").read_text()
    assert max(count for _, count in result["timelines"]["auto"]["load"]) == 4
    assert {depth for *_, depth in result["timelines"]["off"]["modes"]} == {0}
    printed = capsys.readouterr().out
    assert "hover is skipped: it needs the threshold variant" in printed
    assert "resume is skipped: it needs always" in printed
    assert "sweep is skipped" not in printed
