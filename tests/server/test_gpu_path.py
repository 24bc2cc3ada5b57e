"""Faults that only a GPU's backends, graphs and deployments have. None of this runs on a GPU."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from specdial.operating.client import greedy
from support import HAS_V1, architectures, fleet, gpu_backends, gpu_path, since
from support.runs import THRESHOLD, Request, assert_switched_cleanly, prompts, run, wave
from support.upstream import imported

WAVE = wave(prompts(4, longest=12), long=24, short=6)
SCHEDULE = "1:3,2:1"
MTP = ["--speculative-algorithm", "EAGLE"]
one_worker = pytest.mark.skipif(HAS_V1, reason="only later releases have this")


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    return gpu_backends.shallow_models(tmp_path_factory.mktemp("shallow"))


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    target, draft, _ = architectures.latent_attention_with_mtp(tmp_path_factory.mktemp("latent"))
    return fleet.Models(target, draft)


@pytest.fixture(scope="module")
def fa3(shallow):
    cap = ["--max-running-requests", 256]
    with gpu_backends.start(shallow, "fa3", "overlap", *cap, threshold=SCHEDULE) as server:
        yield server


def test_doctor_foresees_the_graphs_and_their_memory(shallow, fa3):
    flags = [*gpu_backends.flags("fa3"), "--max-running-requests", 256]
    report = shallow.doctor("overlap", *flags, threshold=SCHEDULE, environment=fleet.GRAPHS)
    graphs = report["graphs"]
    assert fa3.probe("graphs") == {0: [2, 4], 1: [2], 3: [2, 4]}
    assert graphs["batch_sizes"] == {str(depth): s for depth, s in fa3.probe("graphs").items()}
    assert (graphs["reserved_bytes"], graphs["kv_tokens"]) == fa3.probe("call", gpu_path.reserve)
    assert "depth 1 has 1 graphs of the target, for up to 2 requests" in fa3.log
    gpu_path.assert_reserve_fits(fa3)


@pytest.mark.skipif(HAS_V1, reason="each depth has tables of its own there")
def test_the_depths_share_the_targets_page_table(fa3):
    tables = fa3.probe("call", gpu_path.page_tables)
    assert tables.keys() == {0, 1, 3} and len(set(tables.values())) == 1


def test_a_tuning_pass_is_no_larger_than_the_largest_step(fa3):
    assert fa3.probe("call", gpu_path.tuning_requests) == 256 // 4


@pytest.mark.skipif(not HAS_V1, reason="later releases build these themselves")
def test_each_depth_has_a_draft_backend_of_its_own_width(fa3):
    assert fa3.probe("call", gpu_path.draft_widths) == {1: 2, 3: 4}


def operations_of_a_step(server, threshold):
    server.probe("count_operations")
    result = run(server, [Request(prompt, 10) for prompt in prompts(4, longest=12)], threshold)
    return result, Counter(min((step["operations"] for step in result.steps[2:-2]), key=len))


@one_worker
def test_an_off_step_launches_little_more_than_a_plain_servers(shallow):
    with gpu_backends.start(shallow, "fa3", "overlap") as server:
        result, off = operations_of_a_step(server, 0)
    assert result.counters["fill_graph_steps"] == result.counters["plain_steps"] > 0
    with gpu_backends.start(shallow, "fa3", "plain-overlap") as server:
        _, plain = operations_of_a_step(server, None)
    assert (off["replay"], plain["replay"]) == (2, 1)
    assert off.total() - plain.total() <= 5, off - plain


@pytest.mark.parametrize("backend", ["flashinfer", *fleet.in_full_only("fa3", "triton")])
def test_a_drafts_own_pass_is_its_fill_on_a_gpus_backend(shallow, backend):
    with gpu_backends.start(shallow, backend, "overlap", condition="no_shorter_way") as server:
        assert server.probe("fill_form") == "ForwardFill"
        assert_switched_cleanly(server, WAVE, shallow.greedy(WAVE), always=4)


@one_worker
def test_positions_of_three_axes_need_no_lengths_on_the_host(monkeypatch):
    module = imported("sglang.srt.model_executor.forward_batch_info")
    bounds = imported("specdial.releases.sglang_0_5_23.bounds")
    settings = SimpleNamespace(deterministic=SimpleNamespace(rl_on_policy_target=None))
    monkeypatch.setattr(module, "get_exec", lambda: settings)
    offset = torch.tensor([[-2]])
    image = SimpleNamespace(mrope_positions=torch.zeros(3, 6), mrope_position_delta=offset)
    image.get_mrope_position_delta_on_device = lambda _: offset[0]
    batch = SimpleNamespace(seq_lens=torch.tensor([9, 4]), seq_lens_cpu=None)
    arguments = SimpleNamespace(device="cpu"), SimpleNamespace(multimodal_inputs=[image, None])
    bounds.mrope_by_offsets(module.ForwardBatch._compute_mrope_positions_decode, batch, *arguments)
    assert batch.mrope_positions.tolist() == [[6, 3]] * 3


@one_worker
def test_off_steps_allocate_nothing_as_wide_as_the_context(shallow, fa3):
    fa3.probe("call", gpu_path.watch_off_steps)
    crowd = [Request(prompt, 4) for prompt in prompts(6, longest=12)]
    result = run(fa3, crowd, SCHEDULE, return_logprob=True)
    assert result.tokens == shallow.greedy(crowd)
    assert not any(step["graph"] or step["host_lengths"] for step in result.steps)
    sizes = fa3.probe("call", gpu_path.off_step_sizes)
    assert max(sizes["table"]) < 32
    assert sizes["mask"] == {len(crowd)}


@one_worker
@pytest.mark.full
@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_a_backend_inside_another_gets_bounds_too(shallow, mode):
    flags = ["--prefill-attention-backend", "triton", fleet.SKIP_SELF_CHECK]
    flags += ["--speculative-attention-mode", mode]
    crowd = [Request(prompt, 4) for prompt in prompts(6, longest=12)]
    with gpu_backends.start(shallow, "fa3", "overlap", *flags, sizes=[2], threshold=1) as server:
        assert server.status()["off_step"] == "decode"
        server.probe("call", gpu_path.watch_off_steps)
        result = run(server, crowd, 1)
        sizes = server.probe("call", gpu_path.off_step_sizes)
    assert result.tokens == shallow.greedy(crowd)
    assert {step["backend"] for step in result.steps} == {"HybridAttnBackend"}
    assert not any(step["graph"] or step["host_lengths"] for step in result.steps)
    assert max(sizes["table"]) < 32


@one_worker
def test_a_new_capture_frees_the_old_depths(fa3):
    before, after = fa3.probe("call", gpu_path.graphs_left_by_recapture)
    assert before > after == 0


@pytest.mark.skipif(not since("1.0.1"), reason="only this release has them")
def test_off_steps_leave_the_post_verify_graphs_to_speculation(fa3):
    found = fa3.probe("call", gpu_path.post_verify_graphs_by_depth)
    assert found == {0: None, 1: "graphs", 3: "graphs"}


@one_worker
@pytest.mark.full
def test_a_narrower_extend_is_captured_with_its_own_lengths(shallow):
    """FlashAttention's stand-in stops start-up if the lengths run past its queries."""
    flags = ["--speculative-num-steps", 1, "--speculative-num-draft-tokens", 2]
    flags += ["--max-running-requests", 4]
    with gpu_backends.start(
        shallow, "fa3", "overlap", *flags, condition="unlisted_draft"
    ) as server:
        switched = assert_switched_cleanly(server, WAVE, shallow.greedy(WAVE), always=4)
    assert {len(step["replayed"]) for step in switched.steps if not step["on"]} == {2}


@pytest.mark.parametrize(
    ("worker", "condition"),
    [
        ("chain", None),
        ("overlap", "unlisted_draft"),
        pytest.param("chain", "unlisted_draft", marks=pytest.mark.full),
        pytest.param("overlap", None, marks=pytest.mark.full),
    ],
)
def test_a_pd_decode_server_resumes_and_keeps_warm_in_graphs(latent, worker, condition):
    """It has no prefill kernels for MLA. No KV is sent, so its text means nothing."""
    flags = ["--disaggregation-mode", "decode", "--disaggregation-transfer-backend", "fake"]
    flags += [fleet.LARGEST_GRAPH, 3, "--context-length", 128, "--max-running-requests", 8]
    with latent.start(
        worker, *MTP, *flags, environment=fleet.GRAPHS, condition=condition
    ) as server:
        server.probe("call", gpu_path.watch_draft_passes)
        server.probe("reset")
        lengths = [greedy(count) for count in (40, 10, 10)]
        nobody = imported("sglang.srt.disaggregation.utils").FAKE_BOOTSTRAP_HOST  # never dialled
        peer = {"bootstrap_host": [nobody] * 3, "bootstrap_room": [1, 2, 3]}
        server.generate(prompts(3), lengths, **peer)
        steps, _ = server.probe("record")
        assert [False, True] in [[a["on"], b["on"]] for a, b in itertools.pairwise(steps)]
        assert {step["draft_forwards"] for step in steps if not step["on"]} == {
            1 if condition else 0
        }
        assert server.probe("call", gpu_path.eager_draft_modes) == set()


@pytest.mark.parametrize("worker", fleet.EACH_CLASS)
@pytest.mark.full
def test_mtp_under_dp_attention(latent, worker):
    with latent.start(worker, *MTP, *fleet.attention_dp(2)) as server:
        assert server.status()["draft_upkeep"] == "fill"
        switched = run(server, WAVE, THRESHOLD, **{fleet.RANK_KEY: 0})
    with latent.start() as plain:
        assert switched.tokens == run(plain, WAVE).tokens
    assert switched.modes == [True, False, True]
    assert {step["draft_forwards"] for step in switched.steps if not step["on"]} == {0}


def test_kimi_hands_an_eagle3_worker_to_its_language_model():
    kind = imported("sglang.srt.models.kimi_k25").KimiK25ForConditionalGeneration
    taps = []
    language = SimpleNamespace(
        set_eagle3_layers_to_capture=taps.append, get_embed_and_head=lambda: "weights"
    )
    model = SimpleNamespace(language_model=language)
    kind.set_eagle3_layers_to_capture(model, [1, 2, 3])
    assert (taps, kind.get_embed_and_head(model)) == ([[1, 2, 3]], "weights")
