"""What the draft check says of a draft, against what a real server does with it."""

import hashlib
import json
import shlex

import pytest
import torch

from specdial import cli
from specdial.tools.gpucheck import tiny as tiny_files
from specdial_dev import smol as smol_files
from specdial_dev.prompts import encode_chats
from support import HAS_V1, RELEASE, dialects, fleet, runs, second_opinion
from support.dialects import TAP_IDS, Checkpoint
from support.eagle import Reference
from support.served_drafts import SKIP, convert, unless_it_crashes, verifies

QUICK = ("--skip-tokenizer-init", "--skip-server-warmup")
QUESTIONS = [
    "Tom has 12 apples and gives 5 to Ann. How many are left?",
    "A train travels 60 miles an hour for 3 hours. How far does it go?",
]
later_releases = pytest.mark.skipif(RELEASE == "0.5.9", reason="0.5.9 cannot, and check says so")


def check(capsys, draft, target):
    capsys.readouterr()
    status = cli.main(["draft", "check", str(draft), "--target", str(target), "--json"])
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert status == bool(findings)
    return {finding["code"]: finding["severity"] for finding in findings}


class Trained:
    """Serves versions of the shipped draft."""

    def __init__(self):
        self.prompts, self.served = encode_chats(smol_files.tokenizer(), QUESTIONS), {}
        self.target = smol_files.fetch()

    def checkpoint(self):
        return Checkpoint(smol_files.DRAFT, self.target)

    def verifies(self, draft, *flags):
        """The self-check would take most of the time. test_real_model.py runs it on this model."""
        models = fleet.Models(self.target, draft, *QUICK)
        with models.start("chain", fleet.SKIP_SELF_CHECK, *flags) as server:
            return verifies(server, self.prompts, 32)

    def verifies_unless_it_crashes(self, draft):
        return unless_it_crashes(lambda: self.verifies(draft, SKIP))

    def verifies_once(self, draft):
        """Most conversions end in the same files, which need only one server."""
        config = json.loads((draft / "config.json").read_text()) | {"specdial": None}
        key = (
            str(sorted(config.items())),
            hashlib.sha256((draft / "model.safetensors").read_bytes()).digest(),
        )
        if key not in self.served:
            self.served[key] = self.verifies(draft)
        return self.served[key]

    @property
    def original(self):
        counts = self.verifies_once(smol_files.DRAFT)
        assert sum(counts) < 40, "the original hardly drafts, so equal acceptance proves nothing"
        return counts


@pytest.fixture(scope="module")
def trained():
    return Trained()


@pytest.mark.full
def test_a_draft_with_many_faults_converts_back_to_the_same_acceptance(trained, tmp_path):
    draft = dialects.rope_parameters(dialects.own_embedding(trained.checkpoint()))
    draft.set(num_hidden_layers=40, max_position_embeddings=256).drop("head_dim")
    dialects.speculators(draft, tie_word_embeddings=True).put({"d2t": draft.ids})
    dialects.prefixed(draft, "draft.").drop("draft_vocab_size").saved_as("bin")
    converted = convert(draft.write(tmp_path / "draft"), trained.target)
    assert trained.verifies(converted) == trained.original


def assert_lacks_the_class(_folder, log):
    """SGLang stops before any weights load. doctor is told to skip the check that foresees it."""
    assert "Cannot find model module. 'Eagle3LlamaForCausalLM'" in log


@pytest.mark.full
@pytest.mark.parametrize("case", dialects.CASES)
def test_a_server_does_what_the_check_says_and_converting_mends_it(
    trained, case, tmp_path, capsys, monkeypatch
):
    if case == "AngelSlim":
        monkeypatch.setattr(second_opinion, "assert_foresaw_stop", assert_lacks_the_class)
    draft = dialects.CASES[case].rewrite(trained.checkpoint()).write(tmp_path / "draft")
    findings = check(capsys, draft, trained.target)
    assert findings == dialects.CASES[case].expected()
    # One crashes only on a large id. SGLang's CPU loader pads the other's tensors to fit.
    if findings.keys() & {"d2t-absolute", "head-dim"}:
        counts = trained.verifies_unless_it_crashes(draft)
        assert counts is None or sum(counts) > sum(trained.original)
    elif "crash" in findings.values():
        assert trained.verifies_unless_it_crashes(draft) is None
    elif "layer-count" in findings:  # a CPU's fresh memory is zeros, which make a harmless layer
        assert sum(trained.verifies(draft, SKIP)) >= sum(trained.original)
    elif "rope-parameters" in findings:  # it costs little in so short a context
        assert trained.verifies(draft, SKIP) != trained.original
    elif findings:
        assert sum(trained.verifies(draft, SKIP)) > sum(trained.original)
    else:
        assert trained.verifies(draft) == trained.original
    assert trained.verifies_once(convert(draft, trained.target)) == trained.original


def randomly(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.rand(*shape, generator=generator)


def assert_drafts_like(reference, models, worker="chain", *flags, **options):
    """Returns the server's status, the prompts with their answers, and the verifies of each."""
    requests = [runs.Request(prompt, 40) for prompt in runs.prompts(6)]
    pairs = list(zip((r.prompt for r in requests), models.greedy(requests), strict=True))
    expected = [reference.verifies(*pair) for pair in pairs]
    assert sum(expected) < 0.9 * 6 * 39, "the reference hardly drafts"
    with models.start(worker, *flags, threshold=runs.ALWAYS, **options) as server:
        assert verifies(server, [prompt for prompt, _ in pairs], 40) == expected
        wave = runs.wave(runs.prompts(5))
        runs.assert_switched_cleanly(server, wave, models.greedy(wave))
        return server.status(), pairs, expected


def with_every_flag(tiny):
    rand, width = randomly(), tiny_files.WIDTH
    draft = dialects.own_embedding(Checkpoint(tiny.draft, tiny.target))
    draft.tensors["fc.weight"] = draft.tensors["fc.weight"] * 4
    signs = (rand(width) - 0.5).sign()  # they cancel in the logits, but not in what is fed back
    added = {name: draft.tensors[name] * signs for name in ("norm.weight", "lm_head.weight")}
    added["input_norm.weight"] = 0.2 + 2 * rand(3 * width)
    added |= {f"fc_norm.{n}.weight": 0.2 + 2 * rand(width) for n in range(3)}
    added["layers.0.hidden_norm.weight"] = 0.6 * rand(width)
    added |= {f"layers.0.self_attn.{p}_norm.weight": 0.7 + rand(64) for p in "qk"}
    for part, rows in zip("qkvo", (256, 128, 128, width), strict=True):
        added[f"layers.0.self_attn.{part}_proj.bias"] = 0.5 * (rand(rows) - 0.5)
    flags = dict.fromkeys(
        ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"), True
    )
    maths = draft.config | flags
    return dialects.speculators(draft, **flags, **{TAP_IDS: [1, 3, 7]}).put(added), maths


def test_a_speculators_draft_with_every_flag_runs_as_trained_and_is_filled(tiny, tmp_path):
    draft, maths = with_every_flag(tiny)
    models = fleet.Models(tiny.target, convert(draft.write(tmp_path / "draft"), tiny.target))
    status, pairs, expected = assert_drafts_like(
        Reference(tiny, maths, draft.tensors, [1, 3, 7]), models
    )
    assert status["draft_upkeep"] == "fill"
    assert status["filled_tokens"] > 0

    # Equal counts mean something only if each flag moves them.
    def differs(config, dropped="no tensor"):
        tensors = {name: t for name, t in draft.tensors.items() if dropped not in name}
        other = Reference(tiny, maths | config, tensors, [1, 3, 7])
        return any(other.verifies(*pair) != n for pair, n in zip(pairs, expected, strict=True))

    for flag in ("norm_before_residual", "norm_output"):
        assert differs({flag: False}), flag
    for name in ("input_norm", "fc_norm", "q_norm", "k_norm", "v_proj.bias", "embed_tokens"):
        assert differs({}, name), name


@pytest.mark.full
def test_the_flags_hold_under_graphs_and_over_two_ranks(tiny, tmp_path):
    draft, maths = with_every_flag(tiny)
    models = fleet.Models(tiny.target, convert(draft.write(tmp_path / "draft"), tiny.target))
    reference = Reference(tiny, maths, draft.tensors, [1, 3, 7])
    graphs = (fleet.LARGEST_GRAPH, 8)
    status, *_ = assert_drafts_like(reference, models, "chain", *graphs, environment=fleet.GRAPHS)
    assert status["plain_graph_steps"] > 0
    status, *_ = assert_drafts_like(reference, models, "chain", "--tp-size", 2)
    assert status["draft_upkeep"] == "fill"


def four_taps(draft):
    fc = draft.tensors["fc.weight"] * 4
    draft.put({"fc.weight": torch.cat([fc, fc[:, :128].flip(0)], 1)})
    return {TAP_IDS: [1, 2, 4, 6]}


def two_layers(draft):
    layer = tiny_files.target_weights(tiny_files.VOCABULARY)
    draft.put({name[6:]: t for name, t in layer.items() if name.startswith("model.layers.1.")})
    draft.set(num_hidden_layers=2)
    return {}


def a_window(draft):
    draft.set(sliding_window=4, layer_types=["sliding_attention"])
    query = "midlayer.self_attn.q_proj.weight"
    draft.put({query: draft.tensors[query] * 0.5})  # so that it looks past its own position
    return {}


def the_targets_head(draft):
    draft.drop("lm_head.weight", "d2t", "t2d").set(draft_vocab_size=tiny_files.VOCABULARY)
    return {}


def six_heads(draft):
    """They do not divide the width. The third of each group is all zeros."""
    for name, axis in (
        ("midlayer.self_attn.q_proj.weight", 0),
        ("midlayer.self_attn.o_proj.weight", 1),
    ):
        a, b, c, d = draft.tensors[name].chunk(4, axis)
        draft.put({name: torch.cat([a, b, 0 * a, c, d, 0 * a], axis)})
    draft.set(num_attention_heads=6)
    return {}


def twice_as_wide(draft):
    """Than its target. The new half is all zeros, which the norms' weights make up for."""

    def widen(name, tensor):
        if name.endswith("norm.weight"):
            return tensor.repeat(2) / 2**0.5
        if name.endswith(("fc.weight", "o_proj.weight", "down_proj.weight")):
            return torch.cat([tensor, 0 * tensor])
        halves = tensor.split(tiny_files.WIDTH, -1)
        return torch.cat([part for half in halves for part in (half, 0 * half)], -1)

    draft.put({"embed_tokens.weight": draft.embedding()}).set(hidden_size=2 * tiny_files.WIDTH)
    draft.put({name: widen(name, t) for name, t in draft.tensors.items() if "weight" in name})
    return {}


@pytest.mark.full
@pytest.mark.parametrize(
    "change",
    [
        the_targets_head,
        six_heads,
        twice_as_wide,
        *(pytest.param(change, marks=later_releases) for change in (two_layers, a_window)),
        pytest.param(four_taps, marks=pytest.mark.skipif(HAS_V1, reason="check refuses it")),
    ],
)
def test_other_shapes_run_as_trained_with_the_printed_flags(tiny, change, tmp_path, capsys):
    draft = Checkpoint(tiny.draft, tiny.target)
    more = change(draft)
    maths = dict(draft.config)
    dialects.speculators(draft, **more)
    models = fleet.Models(tiny.target, convert(draft.write(tmp_path / "draft"), tiny.target))
    printed = shlex.split(capsys.readouterr().out.splitlines()[-1])
    flags = [
        *printed[printed.index("--speculative-num-draft-tokens") + 2 :],
        fleet.LARGEST_GRAPH,
        8,
    ]
    reference = Reference(tiny, maths, draft.tensors, draft.config[TAP_IDS])
    assert_drafts_like(reference, models, "chain", *flags, environment=fleet.GRAPHS)


@pytest.mark.full
def test_an_official_first_generation_draft_runs_as_trained(tiny, tmp_path, capsys):
    draft, width = Checkpoint(tiny.draft, tiny.target), tiny_files.WIDTH
    layer = tiny_files.target_weights(tiny_files.VOCABULARY)
    draft.tensors = {name[6:]: t for name, t in layer.items() if name.startswith("model.layers.0.")}
    draft.drop("layers.0.input_layernorm.weight", "draft_vocab_size").set(bias=False)
    draft.put({"fc.weight": torch.cat([torch.eye(width), 0.1 * torch.eye(width)], 1)})
    folder = dialects.official(draft).write(tmp_path / "draft")
    assert check(capsys, folder, tiny.target).keys() == {
        "architecture",
        "context-length",
        "fc-bias",
    }
    models = fleet.Models(
        tiny.target, convert(folder, tiny.target), "--speculative-algorithm", "EAGLE"
    )
    assert_drafts_like(Reference(tiny, draft.config, draft.tensors), models)


BEYOND_REPAIR = {
    "tensor-missing": lambda d: d.drop("midlayer.self_attn.o_proj.weight"),
    "head-missing": lambda d: d.drop("lm_head.weight"),
    "embedding-missing": lambda d: d.set(target_hidden_size=128, **twice_as_wide(d)).drop(
        "embed_tokens.weight"
    ),
    "shape": lambda d: d.put({"norm.weight": torch.ones(64)}),
    "taps-range": lambda d: d.set(eagle_config={TAP_IDS: [1, 3, 7]}),
}


@pytest.mark.full
@pytest.mark.parametrize("code", BEYOND_REPAIR)
def test_a_fault_beyond_repair_has_the_stated_effect(tiny, code, tmp_path, capsys):
    draft = BEYOND_REPAIR[code](Checkpoint(tiny.draft, tiny.target)).write(tmp_path / "draft")
    ((found, severity),) = check(capsys, draft, tiny.target).items()
    assert found == code

    def accept_length():
        models = fleet.Models(tiny.target, draft, *QUICK)
        with models.start("chain", SKIP, sound=severity != "crash") as server:
            return 2 * 39 / sum(verifies(server, runs.prompts(2), 40))

    if severity == "crash":
        assert unless_it_crashes(accept_length) is None
    else:
        assert accept_length() < 1.15
