"""What draft check finds, and convert repairs. tests/server/test_drafts.py serves such drafts."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from specdial.catalog.supported import LOADERS
from specdial.drafts import configs, identify
from specdial.tools.gpucheck import tiny
from support import NEWEST, OLDEST, dialects, trees
from support.dialects import CASES, TAP_IDS, Checkpoint


@pytest.mark.parametrize("release", LOADERS)
def test_a_sound_draft_gets_no_finding_and_no_note(do, models, release):
    do.release = release
    report = do.report(models.draft)
    assert (report["findings"], report["notes"], report["convert"]) == ([], [], None)


@pytest.mark.parametrize("release", [OLDEST, NEWEST])
@pytest.mark.parametrize("case", CASES)
def test_each_fault_is_found_and_converted_back(do, models, draft, case, release):
    do.release, original = release, Checkpoint(models.draft, models.target)
    folder = CASES[case].rewrite(draft).write(do.folder)
    before = trees.contents(folder)
    assert do.findings(folder) == CASES[case].expected(release)
    config, tensors, _ = do.convert(folder)
    assert trees.contents(folder) == before

    reshaped = {"own embedding": dialects.own_embedding, "fused projections": dialects.fused}
    expected = reshaped.get(case, lambda same: same)(original)
    assert tensors.keys() == expected.tensors.keys()
    assert all(torch.equal(tensors[name], expected.tensors[name]) for name in tensors)
    assert all(
        config[key] == value for key, value in original.config.items() if key != "model_type"
    )
    assert config.get("eagle_config", {}).get(TAP_IDS, draft.outputs) == draft.outputs
    assert config["specdial"]["format"] == 1
    for do.release in LOADERS:
        assert do.findings(do.out) == {}


@pytest.mark.parametrize("name", dialects.DIALECTS)
def test_the_dialect_and_method_are_named(do, draft, name):
    report = do.report(CASES[name].rewrite(draft))
    assert (report["dialect"], report["method"]) == (name, "eagle3")
    assert identify.method_of(str(do.folder)) == "eagle3"


def first_generation(draft):
    layer = tiny.target_weights(tiny.VOCABULARY)
    draft.tensors = {name[6:]: t for name, t in layer.items() if "layers.0." in name}
    draft.put({"fc.weight": torch.ones(128, 256), "fc.bias": torch.ones(128)})
    draft.drop("layers.0.input_layernorm.weight", "draft_vocab_size")
    return draft.set(architectures=["LlamaForCausalLMEagle"])


def head_by_offset(draft):
    head = tiny.target_weights(tiny.VOCABULARY)["lm_head.weight"]
    return draft.put({"lm_head.weight": head[draft.tensors["d2t"]]})


def narrow(draft):
    """Half as wide as its target."""

    def halve(name, tensor):
        if name == "fc.weight" or name.endswith(
            ("o_proj.weight", "down_proj.weight", "norm.weight")
        ):
            return tensor[:64]
        return tensor[:, : tensor.shape[1] // 2] if tensor.ndim == 2 else tensor

    draft.tensors = {name: halve(name, tensor) for name, tensor in draft.tensors.items()}
    return draft.set(hidden_size=64, target_hidden_size=128)


HEAD, FC = "lm_head.weight", "fc.weight"
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
BEYOND_REPAIR = [
    ("tensor-missing", "silent", lambda d: d.drop(FC)),
    ("tensor-missing", "silent", lambda d: d.drop("midlayer.hidden_norm.weight")),
    ("tensor-missing", "silent", lambda d: d.set(norm_before_fc=True)),
    ("tensor-extra", "suspect", lambda d: d.put({"midlayer.mlp.up_proj.bias": torch.ones(256)})),
    ("shape", "crash", lambda d: d.set(intermediate_size=300)),
    ("shape", "crash", lambda d: d.put({"norm.weight": torch.tensor(1.0)})),
    ("head-missing", "silent", lambda d: d.drop(HEAD)),
    ("head-rows", "silent", head_by_offset),
    ("d2t-missing", "silent", lambda d: d.drop("d2t", "t2d")),
    ("d2t-unfilled", "suspect", lambda d: d.put({"d2t": d.ids * 0}).drop("t2d")),
    ("d2t-invalid", "crash", lambda d: d.put({"d2t": d.ids + 500}).drop("t2d")),
    ("d2t-shape", "crash", lambda d: d.put({"d2t": d.ids[:5]}).drop("t2d")),
    ("embedding-missing", "silent", narrow),
    ("taps-range", "crash", lambda d: d.set(eagle_config={TAP_IDS: [1, 5, 11]})),
    ("taps-range", "crash", lambda d: d.set(eagle_config={TAP_IDS: [1, 5, 5]})),
    ("taps-count", "crash", lambda d: d.put({FC: torch.ones(128, 512)})),
    ("wrong-target", "crash", lambda d: d.put({FC: torch.ones(128, 300)})),
    ("wrong-target", "silent", lambda d: d.set(vocab_size=32000).drop("t2d")),
    ("rope-scaling", "crash", lambda d: d.set(rope_scaling={"rope_type": "unheard-of"})),
    ("context-length", "crash", lambda d: d.set(rope_scaling=DYNAMIC, max_position_embeddings=64)),
    ("activation", "crash", lambda d: d.set(hidden_act="gelu")),
    ("not-eagle", "crash", lambda d: d.put({"mask_hidden": torch.ones(384)})),
    (
        "norm-dropped",
        "silent",
        lambda d: first_generation(d).put({"pre_lm_head_layernorm.weight": torch.ones(128)}),
    ),
]


@pytest.mark.parametrize(("code", "severity", "rewrite"), BEYOND_REPAIR)
def test_what_cannot_be_expressed_is_refused(do, draft, code, severity, rewrite):
    report = do.report(rewrite(draft))
    (finding,) = report["findings"]
    assert (finding["code"], finding["severity"], report["convert"]) == (code, severity, None)
    assert finding["fix"] in do.refusal(draft)


def test_a_dismissed_suspicion_stays_dismissed_but_a_certain_fault_cannot_be(do, draft):
    draft.set(eagle_config={TAP_IDS: draft.boundaries}, tie_word_embeddings=True)
    assert "names no suspect finding" in do.refusal(draft, "--dismiss", "head-tied")
    config, *_ = do.convert(draft, "--dismiss", "taps-convention")
    assert config["eagle_config"][TAP_IDS] == draft.boundaries
    assert do.findings(do.out) == {}


DEEPSEEK, GPT_OSS = "DeepseekV3ForCausalLM", "GptOssForCausalLM"


@pytest.mark.parametrize(
    ("target", "release", "stated", "severity", "written"),
    [
        ("LlamaForCausalLM", NEWEST, {TAP_IDS: [3, 5, 10]}, "silent", [2, 4, 9]),
        ("LlamaForCausalLM", NEWEST, {TAP_IDS: [1, 5, 8]}, "suspect", [1, 5, 8]),
        (
            "LlamaForCausalLM",
            OLDEST,
            {"aux_hidden_states_layer_ids": [3, 5, 10]},
            "silent",
            [3, 5, 10],
        ),
        (
            "LlamaForCausalLM",
            NEWEST,
            {TAP_IDS: [3, 5, 10], "_torchspec_version": "0.1"},
            "silent",
            [3, 5, 10],
        ),
        ("LlamaForCausalLM", NEWEST, {"eagle_config": {TAP_IDS: [3, 5, 10]}}, None, [3, 5, 10]),
        (DEEPSEEK, OLDEST, {"eagle_config": {TAP_IDS: [2, 6, 9]}}, "suspect", [1, 5, 8]),
        (DEEPSEEK, NEWEST, {"eagle_config": {TAP_IDS: [2, 6, 9]}}, None, [1, 5, 8]),
        (DEEPSEEK, NEWEST, {"eagle_config": {TAP_IDS: [3, 5, 10]}}, "suspect", [4, 6, 11]),
        (DEEPSEEK, NEWEST, {TAP_IDS: [3, 5, 10]}, "silent", [3, 5, 10]),
        (GPT_OSS, NEWEST, {"eagle_config": {TAP_IDS: [2, 6, 12]}}, None, [1, 5, 11]),
        (GPT_OSS, OLDEST, {"eagle_config": {TAP_IDS: [2, 6, 12]}}, "crash", None),
    ],
)
def test_tap_ids_are_written_as_this_release_reads_them_for_this_target(
    do, draft, target, release, stated, severity, written
):
    do.release = release
    do.retarget(architectures=[target])
    assert set(do.findings(draft.set(**stated)).values()) == ({severity} - {None})
    if written:
        assert do.convert(draft)[0]["eagle_config"][TAP_IDS] == written
    else:
        assert "taps-range" in do.refusal(draft)


def test_the_default_taps_repeat_in_a_shallow_target(do, draft):
    do.retarget(num_hidden_layers=5)
    assert do.findings(draft) == {"taps-range": "crash"}


def test_rising_offsets_without_t2d_are_only_a_suspicion(do, draft):
    ids = torch.arange(20) * 3
    draft.put({"d2t": ids, HEAD: draft.tensors[HEAD][:20]}).set(draft_vocab_size=20).drop("t2d")
    assert do.findings(draft) == {"d2t-absolute": "suspect"}
    assert do.convert(draft)[1]["t2d"].nonzero().flatten().tolist() == ids.tolist()


def test_a_full_vocabulary_draft_without_a_head_borrows_the_targets(do, draft):
    draft.drop(HEAD, "d2t", "t2d").set(draft_vocab_size=tiny.VOCABULARY)
    assert do.findings(draft) == {"head-missing": "silent"}
    config, tensors, _ = do.convert(draft)
    assert config["draft_vocab_size"] is None
    assert HEAD not in tensors


def test_with_its_own_embedding_it_gets_a_copy_of_that_head(do, draft, models):
    dialects.own_embedding(draft).drop(HEAD, "d2t", "t2d").set(draft_vocab_size=None)
    config, tensors, _ = do.convert(draft)
    assert (config["draft_vocab_size"], config["draft_own_embedding"]) == (tiny.VOCABULARY, True)
    assert torch.equal(tensors[HEAD], load_file(models.target / "model.safetensors")[HEAD])


def test_a_narrow_draft_keeps_its_embedding_and_learns_the_targets_width(do, draft):
    narrow(draft).put({"embed_tokens.weight": torch.ones(128, 64)}).drop("target_hidden_size")
    assert do.findings(draft) == {"target-hidden-size": "crash"}
    config, tensors, _ = do.convert(draft)
    assert (config["target_hidden_size"], tensors["embed_tokens.weight"].shape) == (128, (128, 64))


@pytest.mark.parametrize(
    ("scale", "findings"), [(1, {}), (1.05, {"embedding-replaced": "suspect"})]
)
def test_a_copy_of_the_embedding_may_be_rounded(do, draft, scale, findings):
    assert (
        do.findings(draft.put({"embed_tokens.weight": draft.embedding().half() * scale}))
        == findings
    )


def test_a_draft_of_the_last_state_needs_no_fc(do, draft):
    assert do.findings(draft.drop(FC).set(eagle_config={"use_aux_hidden_state": False})) == {}


def test_a_quantised_draft_keeps_its_scales(do, draft):
    up = "midlayer.mlp.up_proj.weight"
    draft.put({up: draft.tensors[up].to(torch.float8_e4m3fn), f"{up}_scale": torch.tensor(0.5)})
    assert do.findings(draft.set(quantization_config={"quant_method": "fp8"})) == {}
    _, tensors, _ = do.convert(draft)
    assert (tensors[up].dtype, tensors[f"{up}_scale"].item()) == (torch.float8_e4m3fn, 0.5)


def test_four_taps_and_two_layers_need_a_later_release(do, draft):
    second = {n[6:]: t for n, t in tiny.target_weights(128).items() if "layers.1." in n}
    draft.put({FC: torch.ones(128, 512), **second}).set(num_hidden_layers=2)
    draft.set(eagle_config={TAP_IDS: [0, 2, 4, 6]})
    assert do.findings(draft) == {"later-layer-norm": "silent"}
    do.release = "0.5.12.post1"
    assert do.findings(draft) == {"later-layer-norm": "silent", "taps-count": "suspect"}
    do.release = OLDEST
    assert do.findings(draft).keys() >= {"taps-count", "layer-count"}


def test_first_generation_drafts_from_speculators_and_for_qwen2(do, draft):
    biases = {
        f"layers.0.self_attn.{p}_proj.bias": torch.ones(n)
        for p, n in zip("qkv", (256, 128, 128), strict=True)
    }
    first_generation(draft).put(biases).drop("fc.bias").rename("fc.", "fusion_fc.").rename(
        "layers.0", "transformer"
    )
    draft.config = {"speculators_model_type": "eagle", "transformer_layer_config": draft.config}
    draft.set(tie_word_embeddings=True)
    assert do.findings(draft).keys() == {
        "speculators-config",
        "fc-bias",
        "tensor-name",
        "head-tied",
    }
    config, tensors, output = do.convert(draft)
    assert config["architectures"] == ["Qwen2ForCausalLMEagle"]
    assert not tensors["fc.bias"].any()
    assert "--speculative-algorithm EAGLE " in output
    assert (identify.method_of(str(do.out)), identify.method_of(str(do.target))) == ("eagle", None)
    assert do.findings(do.out, "--algorithm", "eagle3") == {"algorithm": "crash"}


def test_the_printed_flags_follow_the_draft_and_the_target(do, draft):
    do.retarget(quantization_config={"quant_method": "awq"})
    do.out = do.out.with_name("a b; $(c)")
    dialects.speculators(draft.set(sliding_window=64, layer_types=["sliding_attention"]))
    words = shlex.split(do.convert(draft, "--context-length", 300)[2].splitlines()[-1])[3:]
    assert dict(zip(words[::2], words[1::2], strict=True)) == {
        "--model-path": str(do.target),
        "--speculative-algorithm": "EAGLE3",
        "--speculative-draft-model-path": str(do.out),
        "--speculative-num-steps": "5",
        "--speculative-eagle-topk": "1",
        "--speculative-num-draft-tokens": "6",
        "--speculative-draft-window-size": "63",
        "--context-length": "300",
        "--speculative-draft-model-quantization": "unquant",
    }


def test_an_unpatched_sglang_ignores_the_flags(models, draft, tmp_path, monkeypatch):
    folder = draft.set(norm_before_residual=True).saved_as("bin").write(tmp_path / "draft")
    script = "import sys; from specdial import cli; "
    script += "print(cli.main(), {'torch', 'sglang'} & set(sys.modules))"
    command = [sys.executable, "-c", script, "draft", "check", folder, "--target", models.target]
    assert subprocess.check_output(command, text=True).endswith("\n0 set()\n")
    monkeypatch.setenv("PYTHONPATH", str(trees.pristine(tmp_path).parent))
    (tmp_path / "sglang" / "__init__.py").touch()
    output = subprocess.check_output(command, text=True)
    assert "ignores norm_before_residual" in output
    assert "Run `specdial apply-patches`" in output


KEYS = st.sampled_from(
    [
        *(key for _, keys, _ in configs.KINDS for key in keys),
        *("speculators_config", "speculators_model_type", "quantization_config", "torch_dtype"),
        *("mrope_section", "window", "tap_ids", "draft_own_embedding", "_torchspec_version"),
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 1, 4, 64, 128, 2.5, "", "dynamic", "eagle"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
SHAPES = st.none() | st.lists(st.sampled_from([0, 1, 120, 128]), max_size=2)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(CASES)), st.dictionaries(KEYS, VALUES, max_size=2), st.data())
def test_whatever_the_damage_the_printed_command_is_given_only_if_it_works(
    do, models, case, changes, data
):
    draft = CASES[case].rewrite(Checkpoint(models.draft, models.target)).set(**changes)
    names = st.sampled_from(sorted(draft.tensors))
    for name, shape in data.draw(st.dictionaries(names, SHAPES, max_size=1)).items():
        draft.drop(name) if shape is None else draft.put({name: torch.ones(shape)})
    do.release = data.draw(st.sampled_from([OLDEST, NEWEST]))
    with tempfile.TemporaryDirectory() as scratch:
        folder = draft.write(Path(scratch, "draft"))
        status, output = do.run("check", folder)
        promised = status == 0 or "To write a copy" in output
        status, output = do.run("convert", folder, Path(scratch, "out"))
        assert (status == 0) == promised == Path(scratch, "out").exists(), output
