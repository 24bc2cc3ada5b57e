"""Conversations in SGLang's sessions."""

from specdial.operating.client import greedy
from support import RELEASE
from support.runs import prompts

CAN_STREAM = RELEASE != "0.5.9"


def converse(models, server, streaming, ending, turns=6, seed=5):
    """Checks each turn against transformers. `ending` gives sampling that ends a known answer."""
    kind = {"streaming": True} if streaming else {}
    session = server.call("/open_session", {"capacity_of_str_len": 1000, **kind})
    history, last, replies = [], None, []
    for turn, prompt in enumerate(prompts(turns, seed, longest=9)):
        history += prompt
        answer = models._greedy(tuple(history), 5 + turn)
        body = {"input_ids": prompt, "session_params": {"id": session, "rid": last}}
        sampling, answer = ending(answer)
        reply = server.call("/generate", {**body, "sampling_params": sampling})
        meta = reply["meta_info"]
        assert meta["prompt_tokens"] == len(history), (
            "the session holds other tokens than were sent"
        )
        assert reply["output_ids"] == answer, f"turn {turn} differs"
        history, last = history + answer, meta["id"]
        replies.append(meta)
    server.call("/close_session", {"session_id": session})
    return replies


def by_length(answer):
    return greedy(len(answer)), answer


def by_a_stop_token(answer):
    end = min(answer.index(token) for token in (answer[-1], 2) if token in answer)
    return greedy(30, ignore_eos=False, stop_token_ids=[answer[-1]]), answer[: end + 1]
