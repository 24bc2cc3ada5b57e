"""A request for every field of SGLang's generating routes, at the field's edge values.

A case is added to a route's usual body. It applies where the route has its first field, and the
others that the route lacks are left out. So one table serves every release.
"""

import dataclasses
import inspect
import json
from typing import NamedTuple

from specdial.tools.gpucheck import tiny
from support import since
from support.upstream import imported

TEXT, IDS, TOKENS = "Once upon a", [5, 9, 17, 33, 41, 8], 8
CHAT = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
NO_SPACES = {"97": -50.0, "98": -50.0}
ENDS_SOON = {"logit_bias": {str(tiny.EOS): 50.0}, "ignore_eos": False}
HOT = 3.0 if since("1.0.1") else 0  # earlier releases ignore a seed
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0}
MASK = {"return_sampling_mask": True, "temperature": HOT, "top_k": 5, "sampling_seed": 3}
TAG = {"type": "structural_tag", "structures": [{"begin": "<a>", "schema": SCHEMA, "end": "</a>"}]}
TAG["triggers"] = ["<a"]
FUNCTION = {"name": "f", "parameters": SCHEMA}
BIAS = {"35": -100.0, "20": 3.0}


class Unserved(dict):
    """A case that a plain server of a text model may refuse. Ours must then refuse it alike."""


# Labels, routing hints and options of other kinds of servers, none of which should change a token.
LABELS = {
    **{"rid": "mine", "request_id": "resp_mine", "user": "me", "session_id": "s", "no_logs": True},
    **{"extra_key": "k", "cache_salt": "salt", "priority": 3, "routing_key": "r"},
    **{"conversation_id": "c", "custom_labels": {}, "log_metrics": False, "background": False},
    **{"external_trace_header": {}, "received_time": 1.0, "received_time_perf": 1.0},
    **{"validation_time": 0.0, "http_worker_ipc": None, "lora_path": None, "lora_id": None},
    **{"bootstrap_host": None, "bootstrap_port": 1, "bootstrap_room": 1, "decode_tp_size": 1},
    **{"bootstrap_pair_key": "p", "disagg_prefill_dp_rank": 0, "service_tier": "flex"},
    **{"routed_dp_rank": None, "data_parallel_rank": None, "keep_alive": 0, "betas": []},
    "kv_hints": {"protocol_version": "0.1", "message_id": "m"},
    "metadata": {"user_id": "me"},
}
# For images, video and sound, of which these requests have none.
MEDIA = {
    **dict.fromkeys(["image_data", "video_data", "audio_data", "modalities", "images"], None),
    **dict.fromkeys(["mm_hashes", "mm_routing_labels", "mm_content_hashes"], None),
    **dict.fromkeys(["encoder_urls", "encoder_handoff", "num_items_assigned"], None),
    **dict.fromkeys(["video_config", "images_config", "mm_processor_kwargs"], None),
    **dict.fromkeys(["max_dynamic_patch", "image_max_dynamic_patch", "video_max_dynamic_patch"], 2),
    **{"min_dynamic_patch": 1, "need_wait_for_mm_inputs": False, "need_wait_for_image": False},
    **{"use_audio_in_video": False, "doc_split_options": None},
}


def processor():
    module = imported("sglang.srt.sampling.custom_logit_processor")
    return {
        "custom_logit_processor": module.DisallowedTokensLogitsProcessor.to_str(),
        "custom_params": {"token_ids": list(range(3, 70))},
    }


NATIVE = [
    *({"max_new_tokens": count, "return_routed_experts": True} for count in (0, 1, 2, 3, 4, 5)),
    {"text": TEXT, "input_ids": None, "return_prompt_token_ids": True},
    {"input_ids": [IDS, IDS[:1], IDS[::-1]], "return_routed_experts": True, **LOGPROBS},
    {"n": 2},
    {"stream": True, "stream_interval": 3, "return_routed_experts": True, **LOGPROBS},
    {"top_p": 0.0001, "temperature": 1.5},
    {"top_k": 1, "temperature": 1.5},
    {"min_p": 0.999, "temperature": 1.5},
    {"sampling_seed": 0, "temperature": HOT, **LOGPROBS},
    {"frequency_penalty": 2.0, "presence_penalty": -2.0, "repetition_penalty": 2.0, **LOGPROBS},
    {"min_new_tokens": 6, **ENDS_SOON, "skip_special_tokens": False, "no_stop_trim": True},
    {"logit_bias": BIAS, "spaces_between_special_tokens": False, **LOGPROBS},
    {"stop": list("aeiou"), "ignore_eos": False, "return_routed_experts": True, **LOGPROBS},
    {"stop_regex": [".{5}"], "ignore_eos": False, "return_routed_experts": True, **LOGPROBS},
    {"stop_token_ids": list(range(40, 70)), "ignore_eos": False, "return_routed_experts": True},
    {"json_schema": json.dumps(SCHEMA), "ignore_eos": False, "logit_bias": NO_SPACES},
    {"regex": "[^!]{6}", "ignore_eos": False, "return_routed_experts": True, **LOGPROBS},
    {"ebnf": "root ::= [^!]+", "ignore_eos": False},
    {"structural_tag": json.dumps(TAG), "ignore_eos": False},
    {"custom_params": {"speculate": False}, "return_routed_experts": True, **LOGPROBS},
    {"return_logprob": True, "top_logprobs_num": 0, "logprob_start_len": -1},
    {"token_ids_logprob": [0, 127], "return_text_in_logprobs": True, **LOGPROBS},
    {"logprob_start_len": 5, "top_logprobs_num": 20, "return_logprob": True, "max_new_tokens": 0},
    {"return_flat_raw_top_logprobs": True, "return_flat_raw_output_top_logprobs": True, **LOGPROBS},
    {"return_flat_raw_top_logprobs_b64": True, "return_flat_raw_top_logprobs": True, **LOGPROBS},
    {"return_hidden_states": True, "input_ids": [IDS[2:], IDS[3:]]},
    {"return_hidden_states": True, "input_ids": IDS[1:], "max_new_tokens": 1},
    Unserved(return_hidden_states="last"),
    Unserved(return_hidden_states="last", input_ids=IDS[4:], max_new_tokens=1),
    {"routed_experts_start_len": len(IDS), "return_routed_experts": True},
    Unserved(routed_experts_start_len=-1, return_routed_experts=True),
    {"return_bytes": True, "return_entropy": True, "require_reasoning": True},
    MASK,
    {"sampling_logprobs_mode": "support", **MASK},
    {"return_flat_raw_sampling_mask": True, "return_flat_raw_sampling_mask_b64": True, **MASK},
    Unserved(return_indexer_topk=True),
    Unserved(token_ids_logprob_rows=[[3, 4]] * (len(IDS) - 1), max_new_tokens=0, **LOGPROBS),
    Unserved(token_indices_to_pool=[2], max_new_tokens=0, token_ids_logprob=[3], **LOGPROBS),
    Unserved(multi_item_delimiter_indices=None),
    Unserved(decision_layout=None),
    Unserved(positional_embed_overrides=None),
    Unserved(input_embeds=[[0.5] * tiny.WIDTH] * 3, input_ids=None),
    Unserved(beam_width=2),
    Unserved(bidir_prefix_len=2),
    Unserved(watermark={"enabled": True}),
    Unserved(max_thinking_tokens=2),
    Unserved(session_params={"id": "never opened"}),
]
RETURNS = {
    **{"return_routed_experts": True, "routed_experts_start_len": 1, "return_token_ids": True},
    **{"return_cached_tokens_details": True, "return_spec_tokens_details": True},
    **{"return_prompt_token_ids": True, "return_meta_info": True},
    **{"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True},
}
# The other routes turn their requests into native ones, so each case here has several fields.
TRANSLATED = [
    {"top_p": 0.0001, "temperature": 1.0, "top_k": 50, "min_p": 0.1},
    {"frequency_penalty": 1.0, "presence_penalty": 1.0, "repetition_penalty": 1.5},
    {"seed": 3, "temperature": HOT, "logit_bias": BIAS},
    {"min_tokens": 6, **ENDS_SOON, "skip_special_tokens": False, "no_stop_trim": True},
    {"stop": list("aeiou"), "stop_regex": [".{9}"], "stop_token_ids": [77]},
    {"stop_sequences": list("aeiou"), "system": "Hi"},
    {"n": 2, "best_of": 2, "suffix": ""},
    {"regex": "[^!]{6}"},
    {"ebnf": "root ::= [^!]+"},
    {"json_schema": json.dumps(SCHEMA), "logit_bias": NO_SPACES},
    {"response_format": {"type": "json_object"}, "logit_bias": NO_SPACES},
    {"stream": True, "stream_options": {"include_usage": True}},
    RETURNS,
    {"return_hidden_states": True},
    {"chat_template_kwargs": {"a": 1}, "separate_reasoning": False, "stream_reasoning": False},
    Unserved(return_sampling_mask=True, return_meta_info=True),
    Unserved(sampling_logprobs_mode="support"),
    Unserved(watermark={"enabled": True}),
    Unserved(session_params={"id": "never opened"}),
]
COMPLETIONS = [
    {"logprobs": 2, "echo": True},
    {"logprobs": 0, "stream": True, "max_tokens": 9},
]
CHATS = [
    {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 9},
    {"logprobs": True, "top_logprobs": 2, "stream": True},
    {"tools": [{"type": "function", "function": FUNCTION}], "parallel_tool_calls": False},
    {"tool_choice": "none", "reasoning_effort": "low", "continue_final_message": True},
    {"return_flat_raw_output_top_logprobs": True, "return_flat_raw_top_logprobs_b64": True}
    | {"logprobs": True, "top_logprobs": 2, "return_meta_info": True},
    {"return_flat_raw_sampling_mask": True, "return_flat_raw_sampling_mask_b64": True}
    | {"return_sampling_mask": True, "return_meta_info": True},
    Unserved(input_ids=IDS),
    Unserved(thinking={"type": "disabled"}),
    Unserved(task="title"),
]
RESPONSES = [
    {"instructions": "Hi", "store": False, "truncation": "auto", "reasoning": {"effort": "low"}},
    {"tools": [], "tool_choice": "none", "parallel_tool_calls": False, "max_tool_calls": 1},
    Unserved(top_logprobs=2, include=["message.output_text.logprobs"]),
    Unserved(text={"format": {"type": "json_object"}}),
    Unserved(previous_response_id="resp_none"),
]
MESSAGES = [
    {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "auto"}},
    Unserved(thinking={"type": "disabled"}, output_config={"effort": "low"}),
]
OLLAMA = [
    {"stream": True},
    {"format": "json", "think": False, "system": "Hi", "suffix": "", "template": ""},
    {"context": [3], "raw": True},
]
SCORES = [
    {"apply_softmax": True, "item_first": True, "return_token_logprobs": True, "temperature": 2.0},
    Unserved(return_pooled_hidden_states=True),
    Unserved(score_extraction_token="a"),
    Unserved(embed_override_token_id=5, query_embed_overrides=None, item_embed_overrides=None),
]


class Route(NamedTuple):
    kind: str | None  # the module and class of its request, unless another route has that
    body: dict
    cases: list


USUAL = {"model": "tiny", "temperature": 0}
NATIVE_SAMPLING = {"temperature": 0, "max_new_tokens": TOKENS, "ignore_eos": True}
CHAT_BODY = {**USUAL, "messages": CHAT, "max_tokens": TOKENS}
OPTIONS = {"model": "tiny", "stream": False, "options": {"temperature": 0, "num_predict": TOKENS}}
OPENAI, QUESTION = (
    "entrypoints.openai.protocol",
    {"id": "q", "type": "yes_no", "question": "Is it?"},
)
ROUTES = {
    "/generate": Route(
        "managers.io_struct:GenerateReqInput", {"input_ids": IDS, **NATIVE_SAMPLING}, NATIVE
    ),
    "/v1/completions": Route(
        f"{OPENAI}:CompletionRequest",
        {**USUAL, "prompt": TEXT, "max_tokens": TOKENS},
        TRANSLATED + COMPLETIONS,
    ),
    "/v1/chat/completions": Route(f"{OPENAI}:ChatCompletionRequest", CHAT_BODY, TRANSLATED + CHATS),
    "/v1/responses": Route(
        f"{OPENAI}:ResponsesRequest",
        {**USUAL, "input": TEXT, "max_output_tokens": TOKENS},
        TRANSLATED + RESPONSES,
    ),
    "/v1/messages": Route(
        "entrypoints.anthropic.protocol:AnthropicMessagesRequest", CHAT_BODY, TRANSLATED + MESSAGES
    ),
    "/api/chat": Route(
        "entrypoints.ollama.protocol:OllamaChatRequest", {**OPTIONS, "messages": CHAT}, OLLAMA
    ),
    "/api/generate": Route(
        "entrypoints.ollama.protocol:OllamaGenerateRequest", {**OPTIONS, "prompt": TEXT}, OLLAMA
    ),
    "/invocations": Route(None, CHAT_BODY, []),
    "/vertex_generate": Route(
        None,
        {"instances": [{"text": TEXT}], "parameters": {"sampling_params": NATIVE_SAMPLING}},
        [],
    ),
    "/v1/score": Route(
        f"{OPENAI}:ScoringRequest",
        {"model": "tiny", "query": TEXT, "items": ["b", "cd"], "label_token_ids": [5, 9]},
        SCORES,
    ),
    "/v1/decisions": Route(None, Unserved(input=TEXT, questions=[QUESTION]), []),
    "/v1/systemone": Route(
        None, Unserved(model="tiny", state=TEXT, questions={"q": {"type": "noul"}}), []
    ),
}
FROM_A_PREFILL = ("/v1/score", "/v1/decisions", "/v1/systemone")
# SGLang sets these sampling parameters itself.
DERIVED = {
    "stop_strs",
    "stop_regex_strs",
    "stop_str_max_len",
    "stop_regex_max_len",
    "is_normalized",
    "ebnf_full_assistant",
}


def _names(kind):
    module, name = kind.split(":")
    found = getattr(imported(f"sglang.srt.{module}"), name)
    if dataclasses.is_dataclass(found):
        return {field.name for field in dataclasses.fields(found)}
    return set(getattr(found, "model_fields", None) or inspect.signature(found).parameters)


def sampling_fields():
    return _names("sampling.sampling_params:SamplingParams") - DERIVED


def fields_of(path):
    """As the installed release has them. A native request's include its sampling parameters."""
    if ROUTES[path].kind is None:
        return set(ROUTES[path].body)
    names = _names(ROUTES[path].kind)
    return names - {"sampling_params"} | sampling_fields() if path == "/generate" else names


def cases_of(path):
    route, names = ROUTES[path], fields_of(path)
    cases = [case for case in [*route.cases, processor()] if next(iter(case)) in names]
    cases.append({**LABELS, **MEDIA})
    known = [type(case)({k: v for k, v in case.items() if k in names}) for case in cases]
    return [type(route.body)(), *filter(None, known)]


def body_of(path, case):
    body = {**ROUTES[path].body, **case}
    if path == "/generate":
        body["sampling_params"] = {name: body.pop(name) for name in sampling_fields() & set(body)}
    return body
