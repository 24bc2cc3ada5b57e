"""SGLang's own request ends at the same token, for the same reason, however its tokens arrive."""

import re
from array import array
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from specdial.tools.gpucheck import tiny
from support import HAS_V1, RELEASE, since
from support.upstream import imported

A, B, C, AN, THINK_END = 13, 14, 15, 99, 20  # "an" is one token, so a stop can end inside it
TOKENS = st.sampled_from([A, B, C, AN, A, B, C, AN, THINK_END, tiny.EOS])
TEXTS = st.text("abcn", min_size=1, max_size=3)
PATTERNS = st.sampled_from(["b$", "^c", "a[bc]", "c.?a", "b[^a]", "(ab){2}"]) | TEXTS.map(re.escape)
WAYS_TO_STOP = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(2, 16)},
    optional={
        "stop": st.lists(TEXTS, max_size=3),
        "stop_regex": st.lists(PATTERNS, max_size=2),
        "stop_token_ids": st.lists(TOKENS, min_size=1, max_size=2),
        "ignore_eos": st.booleans(),
    },
)
RUNS = st.lists(st.lists(TOKENS, min_size=1, max_size=8), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("tokenizer")
    tiny.write_tokenizer(folder)
    loaded = PreTrainedTokenizerFast.from_pretrained(folder)
    loaded.additional_stop_token_ids = None
    assert loaded.decode([A, B, C, AN]) == "abcan"
    return loaded


def request(tokenizer, ways):
    params = imported("sglang.srt.sampling.sampling_params").SamplingParams(**ways)
    params.normalize(tokenizer)
    module = imported(f"sglang.srt.managers.{'req' if RELEASE == '1.0.1' else 'schedule_batch'}")
    prompt = [A] if HAS_V1 else array("q", [A])
    req = module.Req("id", "a", prompt, params, vocab_size=tiny.VOCABULARY)
    req.tokenizer = tokenizer
    return req


def accept(req, run):
    """What the scheduler does with one step's tokens."""
    req.output_ids.extend(run)
    if RELEASE != "0.5.9":
        req.update_reasoning_tokens(run, THINK_END if HAS_V1 else [THINK_END])
    (req.check_finished if HAS_V1 else req.update_finish_state)(len(run))


def ending(req, runs):
    for run in runs:
        if not req.finished():
            accept(req, run)
    tokens = list(req.output_ids_through_stop)
    reasoning = getattr(req, "reasoning_tokens", 0)
    if since("1.0.1"):  # as it reports them
        reasoning = min(reasoning, len(tokens))
    return tokens, req.finished() and req.finished_reason.to_json(), reasoning


@settings(max_examples=120)
@given(ways=WAYS_TO_STOP, runs=RUNS)
@example(ways={"max_new_tokens": 9, "stop": ["c", "b"]}, runs=[[A, B, C]])
@example(ways={"max_new_tokens": 9, "stop": ["c"], "stop_regex": ["b$"]}, runs=[[A, B, C]])
@example(ways={"max_new_tokens": 9, "stop": ["c"]}, runs=[[A, tiny.EOS, C]])
@example(ways={"max_new_tokens": 2, "stop": ["c"], "stop_token_ids": [A]}, runs=[[A, B, C]])
@example(ways={"max_new_tokens": 9}, runs=[[A, tiny.EOS, B, THINK_END]])
@example(ways={"max_new_tokens": 9}, runs=[[A, tiny.EOS, -1]])  # NaN logits give such a token
def test_runs_end_where_single_tokens_do(tokenizer, ways, runs):
    singly = [[token] for run in runs for token in run]
    assert ending(request(tokenizer, ways), runs) == ending(request(tokenizer, ways), singly)


@pytest.mark.skipif(HAS_V1, reason="here a grammar takes a run only after the check")
def test_a_grammar_that_a_run_has_completed_ends_it_at_its_last_token(tokenizer):
    req = request(tokenizer, {"max_new_tokens": 9, "stop": ["n"]})
    req.grammar = SimpleNamespace(is_terminated=lambda: True)
    assert ending(req, [[A, B, C]])[:2] == ([A, B, C], {"type": "stop", "matched": C})
