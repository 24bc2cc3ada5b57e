"""vLLM's speculative_config, as SGLang's fields. Needs no SGLang."""

import argparse
import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdial.control.policy import SchedulePolicy, ThresholdPolicy
from specdial.control.settings import SCHEDULE, THRESHOLD, Settings
from specdial.errors import SpecdialError
from specdial.tools.gpucheck import tiny, tiny_block
from specdial.vllm_config.translate import translate
from support import architectures

UNSET = {
    **dict.fromkeys((THRESHOLD, SCHEDULE, "quantization", "revision", "speculative_algorithm")),
    **{f"speculative_{name}": None for name in ("num_steps", "eagle_topk", "num_draft_tokens")},
    **{f"speculative_draft_model_{name}": None for name in ("path", "revision", "quantization")},
    "speculative_draft_attention_backend": None,
    "speculative_ngram_max_bfs_breadth": 10,
    "model_path": "/no/target",
    "tp_size": 1,
}
NEWER = {"speculative_ngram_max_trie_depth": 18, "speculative_use_rejection_sampling": False}
BLOCKS = {
    **NEWER,
    **{f"speculative_{name}_block_size": None for name in ("dflash", "dspark", "dfly")},
    "speculative_use_block_verification": False,
}
OLDEST = {
    "speculative_ngram_branch_length": 18,
    "speculative_ngram_min_match_window_size": 1,
    "speculative_ngram_max_match_window_size": 12,
}
EAGLE3 = {"method": "eagle3", "model": "/no/draft", "num_speculative_tokens": 3}
NGRAM = {"method": "ngram", "num_speculative_tokens": 4}
RANGES = "num_speculative_tokens_per_batch_size"


def became(config, release=NEWER, **flags):
    unset = {**UNSET, **release}
    return translate(SimpleNamespace(**{**unset, **flags}, speculative_config=config), unset)


def folder_with(folder, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def flags_of(config, **more):
    return " ".join(became(config, **more).flags).replace("--speculative-", "")


@pytest.mark.parametrize(
    ("config", "algorithm", "path"),
    [
        (EAGLE3, "EAGLE3", "/no/draft"),
        ({**EAGLE3, "method": "EAGLE"}, "EAGLE", "/no/draft"),
        ({**EAGLE3, "method": "draft_model"}, "STANDALONE", "/no/draft"),
        ({**EAGLE3, "method": "deepseek_mtp", "model": None}, "NEXTN", "/no/target"),
    ],
)
def test_a_draft_becomes_a_chain(config, algorithm, path):
    assert flags_of(config) == (
        f"algorithm {algorithm} draft-model-path {path} num-steps 3 eagle-topk 1 num-draft-tokens 4"
    )


def test_ngram_on_each_generation():
    assert flags_of(NGRAM) == (
        "algorithm NGRAM num-draft-tokens 5 ngram-max-bfs-breadth 1 ngram-max-trie-depth 18"
    )
    bounded = {**NGRAM, "prompt_lookup_max": 20}
    assert "prompt_lookup_max is ignored" in became(bounded).warnings[0]
    oldest = became(bounded, OLDEST)
    assert not oldest.warnings
    assert [oldest.fields[name] for name in OLDEST] == [24, 20, 20]
    assert "breadth" not in flags_of(NGRAM, speculative_ngram_max_bfs_breadth=4)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(EAGLE3).encode(),
        ("\ufeff\r\n" + json.dumps(EAGLE3, indent="\t").replace("\n", "\r\n") + "\r\n").encode(),
        json.dumps(EAGLE3).encode("utf-16"),
        b"# a note\r\nmethod: eagle3\r\n\r\nmodel: /no/draft\r\nnum_speculative_tokens: '3'\r\n",
        f"model: org/target\nspeculative-config: '{json.dumps(EAGLE3)}'\n".encode(),
    ],
)
def test_every_form_reads_alike(tmp_path, content):
    (path := tmp_path / "my config").write_bytes(content)
    for form in (path, str(path), json.dumps(EAGLE3), repr(EAGLE3), became(path).stored()):
        assert flags_of(form) == flags_of(EAGLE3)


def test_the_method_is_detected_from_the_config_then_the_tensors_then_the_name(tmp_path):
    def detected(model, **more):
        result = became({"model": model and str(model), "num_speculative_tokens": 2}, **more)
        return result.method, result.detected_from

    eagle3 = tiny.write_draft(tmp_path / "eagle-one")
    target, eagle, _ = architectures.eagle(tmp_path / "eagle3")
    assert detected(eagle3) == ("eagle3", "its tensors")
    assert detected(eagle.rename(tmp_path / "my-eagle3")) == ("eagle", "its tensors")
    assert detected(target)[0] == "draft_model"
    assert detected("/no/eagle-runs/my-EAGLE3") == ("eagle3", "its name")
    assert detected("/no/EAGLE-3B-chat") == ("eagle", "its name")
    assert detected("[ngram]")[0] == "ngram"
    with_mtp = tiny.write_target(tmp_path / "large", num_nextn_predict_layers=1)
    assert detected(None, model_path=str(with_mtp)) == ("mtp", "the target's config")

    proposals = {"proposal_methods": [{"speculative_tokens": 5}]}
    config = {"speculators_model_type": "eagle", "speculators_config": proposals}
    (eagle3 / "config.json").write_text(json.dumps(config))
    assert detected(eagle3) == ("eagle", "its speculators config")
    assert became({"model": str(eagle3)}).fields["speculative_num_steps"] == 5


@pytest.mark.parametrize(("name", "own_flag"), [("dflash", ""), ("dspark", " dspark-block-size 4")])
def test_a_block_draft_needs_only_its_folder(models, tmp_path, name, own_flag):
    """DFlash's block size counts the token before the drafts, and DSpark's does not."""
    draft = str(tiny_block.WRITERS[name.upper()](tmp_path / "eagle3", models.target))
    result = became({"model": draft}, BLOCKS)
    assert (result.method, result.detected_from, result.warnings) == (name, "its config", [])
    assert flags_of({"model": draft}, release=BLOCKS) == (
        f"algorithm {name.upper()} draft-model-path {draft} num-draft-tokens 5{own_flag}"
    )
    shorter = became({"method": name, "model": draft, "num_speculative_tokens": 2}, BLOCKS).fields
    assert shorter["speculative_num_draft_tokens"] == 3
    assert shorter.get("speculative_dspark_block_size") == {"dspark": 2}.get(name)


@pytest.mark.parametrize(
    ("name", "method"),
    [("Qwen3-8B-DFlash-b16", "dflash"), ("dspark_8b", "dspark"), ("gemma-4-E2B-assistant", "mtp")],
)
def test_a_draft_that_cannot_be_read_goes_by_its_name(name, method):
    result = became({"model": f"/no/{name}", "num_speculative_tokens": 3}, BLOCKS)
    assert (result.method, result.detected_from) == (method, "its name")


def test_a_block_draft_gets_only_the_samplers_that_sglang_has_for_it():
    ways = {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}
    result = became({**EAGLE3, "method": "dflash", **ways}, BLOCKS)
    assert result.flags[-2:] == ["4", "--speculative-use-block-verification"]
    assert result.warnings == [
        "draft_sample_method is ignored: SGLang does not offer probabilistic for DFLASH"
    ]


def test_a_gemma_assistant_is_mtp_and_not_a_draft_model(tmp_path):
    draft = folder_with(tmp_path / "small", architectures=["Gemma4AssistantForCausalLM"])
    config = {"model": draft, "num_speculative_tokens": 3}
    assert flags_of(config, quantization="fp8") == (
        f"algorithm NEXTN draft-model-path {draft} num-steps 3 eagle-topk 1 num-draft-tokens 4 "
        "draft-model-quantization unquant"
    )
    assert "algorithm FROZEN_KV_MTP" in flags_of(config, speculative_algorithm="FROZEN_KV_MTP")
    with pytest.raises(SpecdialError, match=r"is a Gemma 4 assistant\. Use method mtp"):
        became({**config, "method": "draft_model"})


def test_a_draft_inside_the_target_needs_no_model(tmp_path):
    def served(config, target):
        fields = became({"num_speculative_tokens": 3, **config}, BLOCKS, model_path=target).fields
        return fields["speculative_algorithm"], fields["speculative_draft_model_path"]

    bundle = folder_with(tmp_path / "bundle", dspark_block_size=5)
    both = folder_with(tmp_path / "both", dspark_block_size=5, num_nextn_predict_layers=1)
    assert served({}, bundle) == ("DSPARK", bundle)
    assert served({}, both) == ("NEXTN", both)
    assert served({"method": "dspark"}, both) == ("DSPARK", both)
    assert served({"method": "dfly"}, both) == ("DFLY", both)

    target = folder_with(tmp_path / "target")
    named = folder_with(tmp_path / "target" / "eagle3")
    other = folder_with(tmp_path / "target" / "fast", architectures=["DFlashDraftModel"])
    assert served({"method": "eagle3"}, target) == ("EAGLE3", named)
    assert served({"subfolder": "fast"}, target) == ("DFLASH", other)


def test_only_the_subfolder_of_a_target_on_the_hub_is_downloaded(tmp_path, monkeypatch):
    draft, calls = folder_with(tmp_path / "eagle3"), []

    def download(name, revision, allow_patterns, **_):
        calls.append((name, revision, allow_patterns))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    config = {**EAGLE3, "model": None}
    assert draft in flags_of(config, model_path="org/target", revision="v1")
    assert draft in flags_of({**config, "revision": "v2"}, model_path="org/target", revision="v1")
    assert calls == [("org/target", revision, ["eagle3/*"]) for revision in ("v1", "v2")]


def test_keys_may_have_hyphens():
    config = {**EAGLE3, "disable_by_batch_size": 9}
    assert flags_of({key.replace("_", "-"): config[key] for key in config}) == flags_of(config)


@pytest.mark.parametrize(
    ("key", "default", "changed"),
    [
        ("draft_decode_context_parallel_size", None, 2),
        ("draft_enable_eplb", True, False),
        ("suffix_decoding_corpus_tokens", None, 1000),
        ("prefill_context_kv_only", False, True),
        ("prefill_skip_draft_verification", False, True),
        ("draft_temperature_scale", None, 0.5),
        ("parallel_drafting", False, True),
        ("draft_tensor_parallel_size", 8, 1),
    ],
)
def test_a_key_that_only_tunes_speed_warns(key, default, changed):
    assert became({**EAGLE3, key: default}, tp_size=8).warnings == []
    result = became({**EAGLE3, key: changed}, tp_size=8)
    assert result.fields == became(EAGLE3).fields
    assert [warning.partition(":")[0] for warning in result.warnings] == [f"{key} is ignored"]


class Installed(SimpleNamespace):
    """A release with values that no real one has."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser):
        parser.add_argument("--attention-backend", choices=["fa3", "next_year"])
        parser.add_argument("--speculative-draft-attention-backend")
        parser.add_argument("--speculative-draft-model-quantization", choices=["fp3"])


def test_the_installed_sglang_says_which_values_exist():
    def result(**keys):
        return translate(Installed(**UNSET, speculative_config=EAGLE3 | keys), UNSET)

    assert result(attention_backend="NEXT_YEAR", quantization="fp3").flags[-3::2] == [
        *("next_year", "fp3")
    ]
    lacking = result(attention_backend="flashinfer")
    assert lacking.fields == result().fields
    assert lacking.warnings[0].endswith("It has fa3, next_year")
    with pytest.raises(SpecdialError, match=r"Did you mean 'fp3'\? It has fp3\. Use one of"):
        result(quantization="fp8")


@st.composite
def ranges(draw):
    starts = sorted({1, *draw(st.sets(st.integers(2, 40), max_size=4))})
    rows = zip(starts, [*starts[1:], 60], strict=True)
    return [[a, draw(st.integers(a, b - 1)), draw(st.integers(0, 4))] for a, b in rows]


@given(st.none() | ranges(), st.none() | st.integers(1, 50))
def test_every_batch_size_gets_the_depth_that_vllm_gives_it(rows, disable):
    if rows is None and disable is None:
        return
    fields = became(
        {**EAGLE3, RANGES: rows and rows[::-1], "disable_by_batch_size": disable}
    ).fields
    settings = Settings.parse(fields)
    policy = SchedulePolicy(settings.schedule)
    if settings.threshold is not None:
        policy = ThresholdPolicy(3, settings.threshold)
    for size in range(1, 80):
        begun = [tokens for first, _, tokens in rows or [[1, 1, 3]] if first <= size]
        assert policy.decode(size).depth == min(begun[-1], 3) * (size < (disable or 99))


def test_keys_for_the_draft():
    config = {**EAGLE3, "revision": "v2", "attention_backend": "FLASH_ATTN", "max_model_len": 9}
    result = became(config, quantization="fp8")
    assert result.flags[-6:] == [
        *("--speculative-draft-model-revision", "v2"),
        *("--speculative-draft-attention-backend", "fa3"),
        *("--speculative-draft-model-quantization", "unquant"),
    ]
    assert result.warnings == ["max_model_len is ignored: SGLang has no equivalent"]
    sampled = {**EAGLE3, "draft_sample_method": "probabilistic"}
    assert flags_of(sampled).endswith("use-rejection-sampling")
    assert became(sampled, **{THRESHOLD: "auto"}).warnings == []


def test_flags_that_agree_with_the_config_or_add_to_it_are_no_clash():
    mtp = {"method": "mtp", "speculative_token_tree": "[(0,), (0, 0)]"}
    assert became(mtp, speculative_algorithm="EAGLE", speculative_num_steps=2).method == "mtp"
    assert THRESHOLD not in became(EAGLE3, **{THRESHOLD: "auto"}).fields
    assert flags_of({**EAGLE3, "model": None}, speculative_draft_model_path="/no/draft")


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({**EAGLE3, "num_speculative_token": 3}, {}, "Did you mean 'num_speculative_tokens'?"),
        ({**EAGLE3, "method": "egale3"}, {}, "Did you mean 'eagle3'?"),
        ({**EAGLE3, "method": "medusa"}, {}, "no equivalent of method medusa"),
        ({**EAGLE3, "method": "single_forward"}, {}, "no equivalent of method single_forward"),
        ({**EAGLE3, "method": "double_forward"}, {}, "no equivalent of method double_forward"),
        ({**EAGLE3, "method": "dflash"}, {}, "this SGLang release has no DFLASH"),
        ({**EAGLE3, "use_heterogeneous_vocab": True}, {}, "no equivalent of use_heterogeneous"),
        ({**EAGLE3, "num-speculative-tokens": 2}, {}, "a key is there twice"),
        ({**EAGLE3, "subfolder": "eagle3"}, {}, "it excludes model"),
        ({**EAGLE3, "model": None, "subfolder": "x"}, {}, "no draft was found in the subfolder"),
        ({**EAGLE3, "speculative_token_tree": "[(0,), (1,)]"}, {}, "must be a chain"),
        ({**EAGLE3, "num_speculative_tokens": True}, {}, "whole number, 1 or more"),
        ({**EAGLE3, "num_speculative_tokens": None}, {}, "num_speculative_tokens is missing"),
        ({**EAGLE3, "model": None}, {}, "needs a draft"),
        ({**EAGLE3, RANGES: [[1, 8, 3], [8, 9, 1]]}, {}, "overlaps"),
        ({**EAGLE3, RANGES: [[2, 8, 3]]}, {}, "must start at a batch size of 1"),
        ({**NGRAM, "prompt_lookup_min": 5, "prompt_lookup_max": 2}, {}, "is above"),
        ({"num_speculative_tokens": 3}, {}, "needs a method or a model"),
        (EAGLE3, {"speculative_eagle_topk": 4}, "clashes with --speculative-eagle-topk 4"),
        (EAGLE3, {"speculative_algorithm": "NGRAM"}, "clashes with --speculative-algorithm"),
        ({**NGRAM, "disable_by_batch_size": 9}, {THRESHOLD: "9"}, "threshold 8, which clashes"),
        ({**NGRAM, "disable_by_batch_size": 9}, {SCHEDULE: "8:1"}, "clashes"),
        ("{method: ngram}", {}, "put it in single quotes"),
        ("/no/file.json", {}, "neither a file nor JSON"),
        ("[1]", {}, "must hold keys and values"),
    ],
)
def test_a_refusal_names_the_cause(config, flags, message):
    with pytest.raises(SpecdialError, match=re.escape(message)):
        became(config, **flags)
