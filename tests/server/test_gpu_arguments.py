"""Launches of large models on many GPUs, as far as SGLang resolves their arguments."""

import json
import shutil

import pytest

from specdial.tools.gpucheck import tiny as tiny_files
from support import HAS_V1, RELEASE, architectures, fleet, gpu_path, since
from support.forked import in_fork

MTP = ["--speculative-algorithm", "EAGLE"]
DEEPEP = ["--moe-a2a-backend", "deepep"]
BUFFER = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
LARGE_GRAPHS = [fleet.LARGEST_GRAPH, 512]


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    target, draft, _ = architectures.latent_attention_with_mtp(tmp_path_factory.mktemp("latent"))
    return fleet.Models(target, draft, *MTP)


def graph_sizes(report):
    assert report["refused"] == []
    return {int(depth): sizes for depth, sizes in report["graphs"]["batch_sizes"].items()}


def test_a_tree_is_refused_where_mla_would_verify_it_as_a_chain(latent):
    (refusal,) = latent.doctor("tree", "--attention-backend", "flashinfer")["refused"]
    assert "the flashinfer backend would verify it as a chain" in refusal
    assert "Use --speculative-eagle-topk 1, or --attention-backend triton" in refusal
    assert latent.doctor("chain", "--attention-backend", "flashinfer")["ok"]
    assert latent.doctor("tree", "--attention-backend", "triton")["ok"]


@pytest.mark.skipif(not HAS_V1, reason="later releases can move an MLA cache's tokens")
def test_a_tree_is_refused_where_an_mla_cache_has_pages(latent):
    (refusal,) = latent.doctor("tree", "--attention-backend", "fa3", "--page-size", 16)["refused"]
    assert "--page-size 1" in refusal
    assert "cannot move accepted tokens" in refusal


def test_a_sparse_target_is_offered_only_a_chain(latent, tmp_path):
    target = shutil.copytree(latent.target, tmp_path / "sparse")
    config = target / "config.json"
    indexer = {"index_topk": 16, "index_head_dim": 128, "index_n_heads": 2}
    config.write_text(json.dumps({**json.loads(config.read_text()), **indexer}))
    flags = ["--model-path", target, "--attention-backend", "flashinfer"]
    (refusal,) = latent.doctor("tree", *flags, prepare=gpu_path.claim_an_h100)["refused"]
    assert refusal.endswith("as a chain. Use --speculative-eagle-topk 1.")


def test_graphs_that_the_users_own_cap_gives_stock_too_are_not_reserved_for(tiny):
    options = {"threshold": 128, "environment": fleet.GRAPHS}
    lifted = tiny.doctor("chain", fleet.LARGEST_GRAPH, 256, **options)
    own = tiny.doctor("chain", fleet.LARGEST_GRAPH, 256, "--max-running-requests", 256, **options)
    assert lifted["max_running_requests"] == 256
    assert graph_sizes(own) == graph_sizes(lifted)
    # Stock would verify all 256, and that takes more than our off steps do.
    assert 0 == own["graphs"]["reserved_bytes"] < lifted["graphs"]["reserved_bytes"]


def test_each_replica_gets_one_cap(tiny):
    alone = tiny.doctor("chain")["max_running_requests"]
    assert tiny.doctor("chain", "--dp-size", 4)["max_running_requests"] == alone == 256


@pytest.mark.parametrize("threshold", [8, "auto"])
def test_no_step_overflows_deepeps_buffer(latent, threshold):
    flags = [*fleet.attention_dp(4), *DEEPEP, *LARGE_GRAPHS]
    report = latent.doctor("overlap", *flags, threshold=threshold, environment=fleet.GRAPHS)
    assert report["max_running_requests"] == 4 * 128
    tokens = {depth: sizes[-1] * (depth + 1) for depth, sizes in graph_sizes(report).items()}
    assert max(tokens.values()) == tokens[0] == tokens[3] == 128


def test_a_threshold_beyond_deepeps_buffer_lowers_the_cap_or_is_refused(latent):
    flags = [*fleet.attention_dp(4), *DEEPEP, *LARGE_GRAPHS]
    options = {"threshold": 64, "environment": fleet.GRAPHS}
    assert latent.doctor("overlap", *flags, **options)["max_running_requests"] == 4 * 32
    flags += ["--max-running-requests", 512]
    (refusal,) = latent.doctor("overlap", *flags, **options)["refused"]
    assert f"{BUFFER} lets a rank verify 32 requests at once" in refusal
    options["environment"] = {**fleet.GRAPHS, BUFFER: "256"}
    assert graph_sizes(latent.doctor("overlap", *flags, **options))[3][-1] == 64


def test_a_low_ceiling_keeps_a_size_that_the_ranks_can_share(latent):
    flags = ["--tp-size", 4, *DEEPEP, "--speculative-max-batch-size", 2, *LARGE_GRAPHS]
    assert graph_sizes(latent.doctor("overlap", *flags, environment=fleet.GRAPHS))[3][-1] == 4


@pytest.mark.skipif(RELEASE != "0.5.12.post1", reason="only here has its choice no driver")
def test_a_method_that_sglang_chooses_later_is_refused(tiny, tmp_path):
    config = tiny_files.write_target(tmp_path, num_hidden_layers=1) / "config.json"
    assistant = {"architectures": ["Gemma4AssistantForCausalLM"]}
    config.write_text(json.dumps({**json.loads(config.read_text()), **assistant}))
    flags = [*MTP, "--speculative-draft-model-path", tmp_path, "--speculative-skip-draft-check"]
    (refusal,) = tiny.doctor("chain", *flags)["refused"]
    assert "does not support Gemma's MTP on this SGLang (it does on 0.5.19 to " in refusal


@pytest.mark.skipif(not since("1.0.1"), reason="no such variable")
def test_the_rust_server_is_not_refused_with_dp_attention(latent):
    report = latent.doctor(
        "overlap", *fleet.attention_dp(2), environment={"SGLANG_RUST_SERVER": "1"}
    )
    assert report["refused"] == []


def test_each_depth_has_graphs_up_to_its_own_reach(tiny):
    options = {"threshold": "8:3,16:2,inf:1", "environment": fleet.GRAPHS}
    sizes = graph_sizes(tiny.doctor("chain", *LARGE_GRAPHS, **options))
    assert {depth: each[-1] for depth, each in sizes.items()} == {0: 512, 1: 512, 2: 16, 3: 48}


def test_doctor_prints_the_graphs_and_what_they_cost(tiny):
    flags, variables = tiny.flags("chain")
    arguments = ["doctor", "--device", "cpu", *flags, fleet.LARGEST_GRAPH, 64]
    status, text = in_fork(arguments, {**variables, **fleet.GRAPHS})
    assert status == 0
    assert "batch sizes, up to 64 requests" in text.partition("off: ")[2].splitlines()[0]
    assert "batch sizes, up to 48 requests" in text.partition("depth 3: ")[2].splitlines()[0]
    assert "it loses about" in text.partition("KV cache ")[2]
