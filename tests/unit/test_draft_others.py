"""What draft check says of DFlash and DSpark drafts and Gemma assistants, which servers load."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from specdial.drafts import identify
from specdial.tools.gpucheck import tiny_block
from support import HAS_V1, OLDEST, dspark_exports, gemma

Q_NORM = "layers.0.self_attn.q_norm.weight"
CRASH, SILENT, SUSPECT = "crash", "silent", "suspect"


def edited(folder, config=None, tensors=None):
    """A value of None removes its key."""

    def merged(old, changes):
        return {key: value for key, value in (old | (changes or {})).items() if value is not None}

    path, weights = folder / "config.json", folder / "model.safetensors"
    path.write_text(json.dumps(merged(json.loads(path.read_text()), config)))
    save_file(merged(load_file(weights), tensors), weights.with_suffix(".new"))
    weights.with_suffix(".new").replace(weights)
    return folder


def taps(*ids, mask=tiny_block.MASK):
    return {
        "dflash_config": {"target_layer_ids": ids, "mask_token_id": mask},
        "mask_token_id": mask,
    }


@pytest.fixture(params=tiny_block.WRITERS)
def block(request, do):
    return tiny_block.WRITERS[request.param](do.folder, do.target)


@pytest.mark.parametrize(
    ("write", "title"),
    [
        (tiny_block.write_dflash, "DFlash"),
        (tiny_block.write_dflash2, "DFlash"),
        (tiny_block.write_dspark, "DSpark"),
    ],
)
def test_a_sound_block_draft_is_named(do, write, title):
    draft = write(do.folder, do.target)
    report = do.report(draft)
    assert (report["method"], report["findings"], report["convert"]) == (title.lower(), [], None)
    assert report["notes"] == [f"It is served with --speculative-algorithm {title.upper()}."]
    assert f"({title})" in do.run("check", draft)[1]
    assert do.findings(draft, "--algorithm", title) == {}
    assert do.findings(draft, "--algorithm", "EAGLE3") == {"not-eagle": CRASH}
    assert do.findings(draft, "--algorithm", "FROZEN_KV_MTP") == {"algorithm": CRASH}
    assert "only those are converted" in do.refusal(draft)
    do.release = OLDEST
    assert do.findings(draft) == {"architecture": CRASH}


@pytest.mark.parametrize(
    ("config", "tensors", "expected"),
    [
        (taps(0, 10), {}, {}),
        (taps(0, 11), {}, {"taps-range": CRASH}),  # Llama hands over what enters a layer
        (taps(-1, 5), {}, {"taps-range": CRASH}),
        (taps(0, 5, 9), {}, {"taps-count": CRASH}),
        (taps(5, 0), {}, {"taps-order": SILENT}),
        (taps(5, 5), {}, {"taps-order": CRASH}),
        (taps(0, 5, mask=10**6), {}, {"mask-token": CRASH}),
        ({"num_target_layers": 36}, {}, {"wrong-target": SUSPECT}),
        ({"hidden_size": 256}, {}, {"wrong-target": CRASH}),
        ({"num_hidden_layers": 2}, {}, {"layer-count": SILENT}),
        ({"max_position_embeddings": 16}, {}, {"context-length": CRASH}),
        ({"architectures": ["MyDFlashOrDSpark"]}, {}, {"architecture": CRASH}),
        ({}, {Q_NORM: None}, {"tensor-missing": SILENT}),
        ({}, {Q_NORM: torch.ones(3)}, {"shape": CRASH}),
        ({}, {"lm_head.weight": torch.ones(8, 128)}, {"head-replaced": SUSPECT}),
    ],
)
def test_each_fault_of_a_block_draft_is_found(do, block, config, tensors, expected):
    report = do.report(edited(block, config, tensors))
    assert {each["code"]: each["severity"] for each in report["findings"]} == expected
    assert report["convert"] is None


@pytest.mark.parametrize(
    ("config", "tensors", "expected"),
    [
        ({"markov_rank": None}, {}, {"markov-head": CRASH}),
        ({"markov_head_type": None}, {}, {"markov-head": CRASH}),
        ({"markov_rank": 4}, {}, {"shape": CRASH}),
        ({}, {"markov_head.markov_w2.weight": None}, {"tensor-missing": SILENT}),
        ({"markov_rank": None, "dspark_config": {"markov_rank": 128}}, {}, {}),
        ({"markov_rank": None, "markov_head_type": None, "dspark_markov_rank": 128}, {}, {}),
    ],
)
def test_dsparks_head_is_checked(do, config, tensors, expected):
    draft = tiny_block.write_dspark(do.folder, do.target)
    assert do.findings(edited(draft, config, tensors)) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {"anchor": SILENT}),
        ({"guesses": None}, {"anchor": SUSPECT}),
        ({"guesses": tiny_block.DEPTH + 1}, {}),
        ({"sample_from_anchor": False}, {}),
        ({"sample_from_anchor": "false"}, {"speculators-config": CRASH}),
        ({"aux_hidden_state_layer_ids": [6, 1]}, {"speculators-config": CRASH}),
        ({"markov_head_type": "other"}, {"speculators-config": CRASH}),
        ({"block_size": None}, {"speculators-config": CRASH}),
    ],
)
def test_a_dspark_export_is_read_as_sglang_reads_it(do, keys, expected):
    assert do.findings(dspark_exports.write(do.folder, do.target, **keys)) == expected


def test_a_target_may_only_list_its_layers(do, block):
    do.retarget(num_hidden_layers=None, layers_block_type=["mamba", "attention"] * 2)
    assert do.findings(block)["taps-range"] == CRASH


def test_sglang_overlooks_an_anchor_key_that_is_nested(do):
    nested = {"dspark_config": {"sample_from_anchor": False}}
    draft = tiny_block.write_dspark(do.folder, do.target, **nested)
    assert do.findings(draft) == {"anchor": SILENT}


def test_a_layout_that_is_not_known_has_its_taps_checked_and_says_so(do):
    draft = tiny_block.write_dflash(do.folder, do.target)
    report = do.report(edited(draft, {"architectures": ["DFlashLagunaForCausalLM"], **taps(40)}))
    assert [each["code"] for each in report["findings"]] == ["taps-range"]
    assert "Its tensors were not checked" in report["notes"][0]


@pytest.mark.parametrize("config", [taps("0", 5), {"dflash_config": []}, {"hidden_size": "128"}])
def test_a_config_with_a_value_of_the_wrong_kind_is_unreadable(do, block, config):
    status, output = do.run("check", edited(block, config))
    assert (status, "Make it" in output) == (2, True)


def test_an_eagle_draft_may_carry_its_targets_dspark_keys(do, draft):
    report = do.report(draft.set(dspark_block_size=5))
    assert (report["method"], report["findings"]) == (identify.EAGLE3, [])


@pytest.fixture(scope="module")
def gemmas(tmp_path_factory):
    if HAS_V1:
        pytest.skip("their transformers cannot write an assistant")
    return gemma.Models(tmp_path_factory.mktemp("gemma"), centroids=True)


@pytest.fixture
def assistant(do, gemmas):
    do.target = gemmas.target
    return shutil.copytree(gemmas.draft, do.folder)


def test_a_sound_assistant_is_named(do, assistant, models):
    assert do.report(assistant)["method"] == identify.ASSISTANT
    assert do.run("check", assistant)[0] == 0
    assert "(Gemma 4 assistant)" in do.run("check", assistant)[1]
    assert do.findings(assistant, "--algorithm", "NEXTN") == {}
    assert do.findings(assistant, "--algorithm", "EAGLE3") == {"not-eagle": CRASH}
    do.target = models.target
    assert "the target is a LlamaForCausalLM" in do.run("check", assistant)[1]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"hidden_size": 256}, "the target's width is 256"),
        ({"vocab_size": 999}, "and the target 999"),
        ({"num_key_value_heads": 2}, "reads 4 KV heads of 32, and the target's has 2 of 32"),
        ({"layer_types": ["full_attention"] * 2}, "neither of the target's last two is"),
    ],
)
def test_an_assistant_must_fit_the_cache_that_it_reads(do, assistant, changes, problem):
    do.retarget(**changes)
    (finding,) = do.report(assistant)["findings"]
    assert (finding["code"], problem in finding["problem"]) == ("wrong-target", True)


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"post_projection.weight": None}, {"tensor-missing": SILENT}),
        ({"masked_embedding.centroids.weight": None}, {"tensor-missing": SILENT}),
        ({"pre_projection.weight": torch.ones(gemma.NARROW, 128)}, {"shape": CRASH}),
    ],
)
def test_an_assistants_tensors_are_checked(do, assistant, tensors, expected):
    assert do.findings(edited(assistant, tensors=tensors)) == expected
