"""SGLang's chat route parses tool calls and reasoning alike, for accepted runs of every length."""

import asyncio
import contextlib
import json
import re
from types import SimpleNamespace
from unittest import mock

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from specdial.runtime.requests.streams import token_by_token
from support import HAS_V1
from support.upstream import imported

CITIES = ("Zürich", "東京")
ARGUMENTS = [json.dumps({"city": city}, ensure_ascii=False) for city in CITIES]
CALLS = [f'{{"name": "weather", "arguments": {arguments}}}' for arguments in ARGUMENTS]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


def each(template, values, between=""):
    return between.join(template.replace("@", value) for value in values)


DEEPSEEK = "<{0}tool▁{{}}{0}>".format("\N{FULLWIDTH VERTICAL LINE}").format
KIMI = "<|tool_call{}|>".format
REPLIES = {
    "hermes": each("<tool_call>@</tool_call>", [call.replace(" ", "") for call in CALLS]),
    "qwen": each("<tool_call>\n@\n</tool_call>", CALLS, "\n"),
    "qwen3_coder": each(
        "<tool_call>\n<function=weather>\n<parameter=city>\n@\n</parameter>\n</function>\n</tool_call>",
        CITIES,
        "\n",
    ),
    "glm": each(
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>@</arg_value>\n</tool_call>",
        CITIES,
        "\n",
    ),
    "llama3": "<|python_tag|>" + ";".join(CALLS),
    "mistral": f"[TOOL_CALLS] [{', '.join(CALLS)}]",
    "pythonic": "[" + each('weather(city="@")', CITIES, ", ") + "]",
    "deepseekv31": DEEPSEEK("calls▁begin")
    + each(f"{DEEPSEEK('call▁begin')}weather{DEEPSEEK('sep')}@{DEEPSEEK('call▁end')}", ARGUMENTS)
    + DEEPSEEK("calls▁end"),
    "kimi_k2": KIMI("s_section_begin")
    + "".join(
        f"{KIMI('_begin')}functions.weather:{index}{KIMI('_argument_begin')}{text}{KIMI('_end')}"
        for index, text in enumerate(ARGUMENTS)
    )
    + KIMI("s_section_end"),
}
THOUGHTS = {
    "qwen3": "<think>\nTwo cities, so two calls.\n</think>\n\n",
    "deepseek-r1": "Two cities, so two calls.\n</think>\n\n",
    "glm45": "<think>Two cities, so two calls.</think>\n",
    "kimi": "◁think▷Two cities, so two calls.◁/think▷",
}
PARSERS = [(tool, None) for tool in REPLIES] + [("qwen", thought) for thought in THOUGHTS]
# One token each, as in the tokenizers of these models.
MARKERS = r"</?(?:tool_call|think|arg_key|arg_value)>|<[|\uff5c].*?>|\[TOOL_CALLS\]|◁.*?▷"


@pytest.fixture(scope="module")
def tokenizer():
    """Knows the replies' ASCII words. Other characters take a token for each byte."""
    from transformers import PreTrainedTokenizerFast

    text = " ".join([*REPLIES.values(), *THOUGHTS.values()])
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    bpe.train_from_iterator([text.encode("ascii", "ignore").decode()], trainer)
    bpe.add_tokens(sorted(set(re.findall(MARKERS, text))))
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="</s>")


async def engine(tokenizer, reply, run, incremental=False):
    """The events of a prefill's token and then of runs, up to the end-of-text token."""
    tokens = [*tokenizer.encode(reply), tokenizer.eos_token_id]
    sent, sent_text, settled = 0, "", ""
    for count in [*range(1, len(tokens), run), len(tokens)]:
        text = tokenizer.decode(tokens[:count], skip_special_tokens=True)
        if text.endswith("\ufffd"):  # SGLang's detokenizer then sends only whole words
            text = settled + text[len(settled) : text.rfind(" ") + 1]
        else:
            settled = text
        ids = tokens[sent * incremental : count]
        meta = {
            **{"id": "id", "prompt_tokens": 1, "completion_tokens": count},
            "finish_reason": {"type": "stop", "matched": None} if count == len(tokens) else None,
            "output_token_logprobs": [(-1.0, token, "") for token in ids],
            "output_token_logprobs_length": count,
            "weight_version": "default",
        }
        yield {"text": text[len(sent_text) * incremental :], "output_ids": ids, "meta_info": meta}
        sent, sent_text = count, text


def collect(stream):
    async def everything():
        return [item async for item in stream]

    return asyncio.run(everything())


@contextlib.contextmanager
def chat_route(tokenizer, tool, thought):
    """SGLang's own, of a server with our flags, on a tokenizer manager that is a mock."""
    flags = {"tool_call_parser": tool, "reasoning_parser": thought}
    flags["speculative_disable_batch_threshold"] = 2
    manager = mock.MagicMock(tokenizer=tokenizer, config_value=flags.get)
    manager.model_config.get_default_sampling_params.return_value = {}
    manager.model_config.hf_config = SimpleNamespace(model_type="llama", architectures=["Llama"])
    templates = mock.MagicMock(force_reasoning=False, reasoning_config=None)
    with contextlib.ExitStack() as stack:
        if HAS_V1:
            manager.server_args = imported("sglang.srt.server_args").ServerArgs("dummy")
            vars(manager.server_args).update(flags)
        else:
            context = imported("sglang.srt.runtime_context").get_context()
            manager.server_args = stack.enter_context(context.override_server_args(**flags))
        chat = imported("sglang.srt.entrypoints.openai.serving_chat")
        yield chat.OpenAIServingChat(manager, templates)


def received(route, events):
    """What a client puts together: the reasoning, the text, the calls and the reason to finish."""
    request = imported("sglang.srt.entrypoints.openai.protocol").ChatCompletionRequest(
        model="tiny", messages=[{"role": "user", "content": "Hi"}], tools=TOOLS, stream=True
    )
    route.tokenizer_manager.generate_request = lambda *_: events
    lines = collect(route._generate_chat_stream(SimpleNamespace(sampling_params={}), request, None))
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines[:-1]]
    assert not [chunk for chunk in chunks if "error" in chunk]
    choices = [chunk["choices"][0] for chunk in chunks]
    deltas, calls = [choice["delta"] for choice in choices], {}
    for call in (call for delta in deltas for call in delta.get("tool_calls") or []):
        parts = calls.setdefault(call["index"], {"name": "", "arguments": ""})
        for key in parts:
            parts[key] += call["function"].get(key) or ""
    return {
        **{
            key: "".join(d.get(key) or "" for d in deltas)
            for key in ("reasoning_content", "content")
        },
        "calls": list(calls.values()),
        "finish_reason": choices[-1]["finish_reason"],
    }


@pytest.mark.parametrize(("tool", "thought"), PARSERS)
def test_runs_of_every_length_parse_as_single_tokens_do(tokenizer, tool, thought):
    reply = THOUGHTS.get(thought, "") + REPLIES[tool]
    with chat_route(tokenizer, tool, thought) as route:
        plain = received(route, engine(tokenizer, reply, 1))
        assert plain["calls"][0]["name"] == "weather"
        assert ("two calls" in plain["reasoning_content"]) == bool(thought)
        for run in range(2, len(tokenizer.encode(reply)) + 1):
            assert received(route, engine(tokenizer, reply, run)) == plain, f"with runs of {run}"


@pytest.mark.once
@pytest.mark.parametrize("incremental", [False, True])
def test_a_split_run_is_the_events_of_plain_decoding(tokenizer, incremental):
    reply = THOUGHTS["qwen3"] + REPLIES["qwen"]
    plain = collect(engine(tokenizer, reply, 1, incremental))
    for run in (2, 3, 5, 12, len(plain)):
        events = engine(tokenizer, reply, run, incremental)
        assert collect(token_by_token(events, tokenizer, {}, incremental)) == plain


@pytest.mark.once
def test_text_that_was_held_back_goes_with_the_first_token_and_a_trimmed_stop_with_none(tokenizer):
    tokens = tokenizer.encode("Two cities, so two calls")
    assert len(tokens) == 6

    async def events():
        for count, text in [(2, "Two"), (6, "Two cities, so two")]:
            meta = {"completion_tokens": count, "finish_reason": None}
            yield {"text": text, "output_ids": tokens[:count], "meta_info": meta}

    texts = [event["text"] for event in collect(token_by_token(events(), tokenizer, {}, False))]
    assert texts == ["Two", "Two", "Two cities,", "Two cities, so", *["Two cities, so two"] * 2]
