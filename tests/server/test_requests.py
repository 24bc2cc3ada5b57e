"""Every request feature gives what a plain server gives, always on and while the mode flips."""

import json
import re

import numpy as np
import openai
import pytest

from specdial.operating.client import greedy
from support import RELEASE, fleet, since, soak
from support.runs import ALWAYS, THRESHOLD, Flip, Request, control, prompts, run
from support.upstream import imported

PROMPTS = prompts(3, seed=3)
MODES = (ALWAYS, Flip(1.0), Flip(0.3, seed=1))
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["small", "large"]}, "ripe": {"type": "boolean"}},
    "required": ["size", "ripe"],
    "additionalProperties": False,
}


@pytest.fixture(params=fleet.EVERY_VERIFIER)
def worker(request):
    return request.param


def visible(reply):
    meta = reply["meta_info"]
    return reply["output_ids"], reply["text"], meta["finish_reason"], meta["completion_tokens"]


def compare(plain, server, requests, check=None, modes=MODES, **options):
    """Returns the plain server's run, and each of ours."""
    expected, runs = run(plain, requests, **options), []
    for mode in modes:
        runs.append(run(server, requests, mode, **options))
        for ours, theirs in zip(runs[-1].replies, expected.replies, strict=True):
            assert visible(ours) == visible(theirs), mode
            if check:
                check(ours["meta_info"], theirs["meta_info"])
    return expected, runs


def assert_both_modes_ran(runs):
    assert runs[0].accepted > 0
    assert runs[1].counters["switches"] >= 2


def test_a_length_limit_inside_an_accepted_run(plain, server):
    requests = [Request(PROMPTS[0], count) for count in range(1, 15)]
    assert_both_modes_ran(compare(plain, server, requests)[1])


@pytest.mark.parametrize("kind", ["stop", "stop_regex", "stop_token_ids", "no_stop_trim"])
def test_a_stop_at_every_place_of_an_answer(tiny, plain, server, kind):
    (answer,) = tiny.greedy([Request(PROMPTS[0], 16)])
    requests = []
    for end in range(2, 16):
        text = tiny.tokenizer.decode(answer[end - 2 : end])
        sampling = {
            "stop": {"stop": [text]},
            "stop_regex": {"stop_regex": [re.escape(text)]},
            "stop_token_ids": {"stop_token_ids": [answer[end]]},
            "no_stop_trim": {"stop": [text], "no_stop_trim": True},
        }[kind]
        requests.append(Request(PROMPTS[0], 24, sampling={**sampling, "ignore_eos": False}))
    expected, runs = compare(plain, server, requests)
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in expected.replies} == {"stop"}
    assert_both_modes_ran(runs)


def test_the_earlier_of_two_stops_wins(tiny, plain, server):
    (answer,) = tiny.greedy([Request(PROMPTS[0], 16)])
    requests = []
    for end in range(2, 14):
        earlier, later = (tiny.tokenizer.decode(answer[at - 1 : at + 1]) for at in (end, end + 1))
        for stops in ({"stop": [later, earlier]}, {"stop": later, "stop_token_ids": [answer[end]]}):
            requests.append(Request(PROMPTS[0], 24, sampling={**stops, "ignore_eos": False}))
    _, (result,) = compare(plain, server, requests, modes=[ALWAYS])
    assert result.modes == [True]


def test_eos(tiny, plain, server, worker):
    sampling = {"ignore_eos": False, "logit_bias": {str(tiny.tokenizer.eos_token_id): 6.0}}
    texts = prompts(12, seed=4)
    if worker == "lookup":  # It can guess only what the prompt has.
        answers = tiny.greedy([Request(text, 12) for text in texts])
        texts = [[*text, *answer, *text] for text, answer in zip(texts, answers, strict=True)]
    requests = [Request(prompt, 60, sampling=sampling) for prompt in texts]
    expected, runs = compare(plain, server, requests)
    assert len({len(tokens) for tokens in expected.tokens if tokens[-1] == 2}) > 3
    if worker != "ngram":  # these answers are too short to repeat themselves
        assert_both_modes_ran(runs)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.5, "top_p": 0.0001},
        {"temperature": 1.5, "top_k": 1},
        {"logit_bias": {"35": -100.0, "20": 3.0}},
    ],
    ids="-".join,
)
def test_a_sampling_parameter(plain, server, sampling):
    requests = [Request(PROMPTS[0], 28, sampling=sampling), Request(PROMPTS[1], 12)]
    assert_both_modes_ran(compare(plain, server, requests, modes=MODES[:2])[1])


def test_a_custom_logit_processor(plain, server):
    processor = imported(
        "sglang.srt.sampling.custom_logit_processor"
    ).DisallowedTokensLogitsProcessor
    requests = [
        Request(PROMPTS[0], 20, sampling={"custom_params": {"token_ids": list(range(3, 70))}})
    ]
    expected, runs = compare(plain, server, requests, custom_logit_processor=processor.to_str())
    assert not set(expected.tokens[0]) & set(range(3, 70))
    if since("1.0.1"):
        assert_both_modes_ran(runs)
    else:
        assert all(each.modes == [False] for each in runs)


def test_a_logit_processor_that_reads_the_answer_so_far(plain, server):
    class EveryNinth(imported("sglang.srt.sampling.custom_logit_processor").CustomLogitProcessor):
        """As a thinking budget does, it forces a token when the answer has a certain length."""

        def __call__(self, logits, params):
            for row, each in zip(logits, params, strict=True):
                if len(each["__req__"].output_ids) % 9 == 8:
                    row[77] = 1e4
            return logits

    requests = [Request(PROMPTS[0], 40, sampling={"custom_params": {}})]
    expected, _ = compare(plain, server, requests, custom_logit_processor=EveryNinth.to_str())
    assert expected.tokens[0].count(77) >= 4


def numbers(nested):
    if isinstance(nested, list):
        return [number for item in nested for number in numbers(item)]
    return [np.nan if nested is None else nested]


def test_logprobs(plain, server):
    def check(ours, theirs):
        kinds = ("token_logprobs", "top_logprobs", "token_ids_logprobs")
        for key in (f"{side}_{kind}" for side in ("input", "output") for kind in kinds):
            assert len(ours[key]) == len(theirs[key]) > 0, key
            np.testing.assert_allclose(
                numbers(ours[key]), numbers(theirs[key]), atol=1e-3, err_msg=key
            )

    requests = [Request(prompt, count) for prompt in PROMPTS[:2] for count in (9, 10, 11, 20)]
    asked = {"top_logprobs_num": 3, "token_ids_logprob": [5, 9], "logprob_start_len": 0}
    _, runs = compare(plain, server, requests, check, return_logprob=True, **asked)
    if (RELEASE, server.status()["worker"]) == ("0.5.9", "EAGLEWorkerV2"):
        assert runs[0].modes == [False]  # its verify computes none
    else:
        assert_both_modes_ran(runs)


def test_hidden_states(plain, server):
    def check(ours, theirs):
        assert len(ours["hidden_states"]) == len(theirs["hidden_states"]) == 10
        for mine, expected in zip(ours["hidden_states"], theirs["hidden_states"], strict=True):
            np.testing.assert_allclose(mine, expected, atol=1e-3)

    requests = [Request(prompt, 10) for prompt in PROMPTS[:2]]
    compare(plain, server, requests, check, return_hidden_states=True)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ({"json_schema": json.dumps(SCHEMA)}, r'\{\s*"size"\s*:\s*"(small|large)"\s*,\s*"ripe".*'),
        ({"regex": r"[^!]{24}![0-9]{3}"}, r"[^!]{24}![0-9]{3}"),
    ],
    ids=["json_schema", "regex"],
)
def test_a_grammar(plain, server, grammar, pattern):
    sampling = {**grammar, "ignore_eos": False, "logit_bias": {"97": -50.0, "98": -50.0}}
    requests = [Request(prompt, 70, sampling=sampling) for prompt in PROMPTS]
    expected, runs = compare(plain, server, [*requests, Request(PROMPTS[0], 30)])
    for reply in expected.replies[:-1]:
        assert re.fullmatch(pattern, reply["text"], re.S)
        assert reply["meta_info"]["finish_reason"]["type"] == "stop"
    assert_both_modes_ran(runs)


def test_a_grammar_that_ends_under_ignore_eos(plain, server):
    grammars = {n: {"regex": f"[^!]{{{n}}}"} for n in range(2, 8)}
    together = [Request(PROMPTS[n % 3], 16, sampling=each) for n, each in grammars.items()]
    together.append(Request(PROMPTS[0], 60))  # it keeps the batch speculating
    # A request waits for its grammar to compile, and a flush would forget the compiled ones.
    run(server, [Request([3], 1, sampling=each) for each in grammars.values()], ALWAYS)
    if since("0.5.19") and not since(
        "1.0.1"
    ):  # its plain server adds a stray token, as doctor says
        expected = run(plain, together)
        *constrained, free = expected.tokens
        runs = [run(server, together, mode, flush=False) for mode in (*MODES[:2], 0)]
        for each in runs:
            assert each.tokens == [*(answer[:-1] for answer in constrained), free]
    else:
        expected, runs = compare(plain, server, together, modes=MODES[:2], flush=False)
    assert runs[0].steps[0]["requests"] == len(together)
    assert runs[0].modes == [True]
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in expected.replies[:-1]} == {
        "stop"
    }


def test_streaming(plain, server):
    body = {"input_ids": PROMPTS[0], "sampling_params": greedy(40)}
    expected = plain.call("/generate", body)
    control(server, Flip(1.0))  # n-gram may know the answer, and then needs only a few steps
    before = server.status()["switches"]
    texts = [chunk["text"] for chunk in server.stream(body)]
    assert texts[-1] == expected["text"]
    assert all(expected["text"].startswith(text) for text in texts)
    assert len(texts) > 1
    assert server.status()["switches"] > before + 4


def test_abort(tiny, server):
    requests = [Request(PROMPTS[n % 3], 60, abort_at=3 + n) for n in range(4)]
    result = run(server, [*requests, Request(PROMPTS[0], 40)], Flip(1.0))
    kinds = [reply["meta_info"]["finish_reason"]["type"] for reply in result.replies]
    assert kinds == ["abort"] * 4 + ["length"]
    tiny.assert_greedy(PROMPTS[0], result.tokens[-1])
    soak.assert_nothing_is_held(server)


def test_the_openai_routes(plain, server):
    def answers(target):
        client = openai.OpenAI(base_url=f"{target.url}/v1", api_key=target.key)
        common = {"model": "tiny", "temperature": 0, "max_tokens": 24}
        chat = {"messages": [{"role": "user", "content": "Hello there"}], **common}
        completion = client.completions.create(prompt="Once upon", n=3, **common)
        scored = client.chat.completions.create(logprobs=True, top_logprobs=2, **chat)
        chunks = list(client.chat.completions.create(stream=True, **chat))
        return (
            [(choice.text, choice.finish_reason) for choice in completion.choices],
            completion.usage.completion_tokens,
            [entry.token for entry in scored.choices[0].logprobs.content],
            "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices),
        )

    control(server, Flip(0.5))
    before = server.status()["switches"]
    ours = answers(server)
    assert ours == answers(plain)
    assert len(ours[0]) == 3
    assert server.status()["switches"] > before + 4


@pytest.mark.full
@pytest.mark.parametrize("worker", ["chain", "overlap"])
def test_hidden_states_leave_the_graphs_and_then_return_to_them(tiny, plain, worker):
    flags = ["--enable-return-hidden-states", fleet.LARGEST_GRAPH, 2, "--context-length", 128]
    requests = [Request(PROMPTS[0], 10)]
    (expected,) = run(plain, requests, return_hidden_states=True).replies
    with tiny.start(worker, *flags, environment=fleet.GRAPHS) as server:
        result = run(server, requests, THRESHOLD, return_hidden_states=True)
        assert {(step["on"], step["graph"]) for step in result.steps} == {(False, False)}
        ours, theirs = (r["meta_info"]["hidden_states"] for r in (result.replies[0], expected))
        np.testing.assert_allclose(numbers(ours), numbers(theirs), atol=1e-3)
        for mode in (0, THRESHOLD):
            after = run(server, requests, mode)
            assert after.tokens == [expected["output_ids"]]
            assert {(step["on"], step["graph"]) for step in after.steps} == {(mode > 0, True)}
