"""After an update, a block draft's server is as one that started with the new weights."""

import numpy as np
import pytest

from specdial.tools.gpucheck import tiny as tiny_files
from support import fleet, since
from support.runs import ALWAYS, Request, prompts, run
from support.updates import (
    ATTENTION,
    copies,
    from_disk,
    from_tensors,
    mask_row,
    prefixed,
    rewritten,
    trained,
    unbiased,
    weights_of,
    with_a_mask,
)

pytestmark = pytest.mark.skipif(not since("1.0.1"), reason="other releases refuse them")
REQUESTS = [Request(prompt, 24) for prompt in prompts(2)]
GRAPHS = [fleet.LARGEST_GRAPH, 2, "--context-length", 128, "--skip-server-warmup"]
# They cancel, and rounding is the same. Only the draft's K and V show them.
SCALES = {"k_norm": 2, "q_norm": 1 / 2, "v_proj": 8, "o_proj": 1 / 8}
DRAFT = "--speculative-draft-model-path"
LOCAL_BROADCAST = "--enable-dp-attention-local-control-broadcast"


@pytest.mark.parametrize("method", ["dflash", *fleet.in_full_only("dspark")])
def test_the_context_is_written_with_the_new_weights_on_and_off(tiny, tmp_path, method):
    draft = unbiased(tmp_path / "draft", method, tiny.target)
    names = {f"{ATTENTION}{part}.weight": scale for part, scale in SCALES.items()}
    scaled = {name: weights_of(draft)[name] * scale for name, scale in names.items()}

    def assert_context(keys, values):
        for mode in (ALWAYS, 0):
            result = run(server, REQUESTS, mode, watch_draft=True)
            assert result.tokens == tiny.greedy(REQUESTS)
            assert result.accepted == (first.accepted if mode else 0)
            assert all(step["graph"] for step in result.steps)
            for old, new in zip(first.draft_kv, result.draft_kv, strict=True):
                rows, scales = min(len(old), len(new)), np.repeat([keys, values], old.shape[1] // 2)
                assert new[:rows] / scales == pytest.approx(old[:rows], abs=1e-3)

    with tiny.start(method, DRAFT, draft, *GRAPHS, environment=fleet.GRAPHS) as server:
        first = run(server, REQUESTS, ALWAYS, watch_draft=True)
        assert np.abs(first.draft_kv[0]).min(1).max() > 0
        from_tensors(server, prefixed(scaled))
        assert_context(SCALES["k_norm"], SCALES["v_proj"])
        from_disk(server, rewritten(tiny.target, tmp_path, weights_of(tiny.target)))
        assert_context(1, 1)


@pytest.mark.full
def test_the_mask_returns_to_a_table_that_takes_adapters(tiny, tmp_path):
    draft, new = with_a_mask(tmp_path / "draft", tiny.target), trained(tiny, tmp_path / "new")
    lora = ["--enable-lora", "--max-lora-rank", 8, "--lora-target-modules", "embed_tokens"]
    flags = [*lora, fleet.SKIP_SELF_CHECK, "--skip-server-warmup"]
    with tiny.start("dflash", DRAFT, draft, *flags) as server:
        mask = server.probe("call", mask_row)
        from_tensors(server, weights_of(new.target))
        assert server.probe("call", mask_row) == mask == pytest.approx([0.01] * tiny_files.WIDTH)
        assert run(server, REQUESTS, ALWAYS).tokens == new.greedy(REQUESTS)


@pytest.mark.full
@pytest.mark.parametrize("more", [[], [LOCAL_BROADCAST]], ids=["dp", "dp-local"])
def test_dflashs_other_copies_follow(tmp_path, more):
    expected = {"table", "stacked"}
    old = fleet.tiny_models(tmp_path / "old", target={"model_type": "qwen3"})
    draft, new = with_a_mask(tmp_path / "first", old.target), trained(old, tmp_path / "new")
    moved = {name: each + 0.1 * each.roll(1, 0) for name, each in weights_of(draft).items()}
    updated = with_a_mask(new.target / "draft", old.target)
    tiny_files.save_weights(updated / "model.safetensors", moved)
    flags = [*fleet.attention_dp(2), *more, "--enable-dp-lm-head", "--skip-server-warmup"]

    def seen(server):
        return run(server, REQUESTS, ALWAYS).tokens, server.probe("call", copies)

    with new.start("dflash", DRAFT, updated, *flags) as server:
        tokens, fresh = seen(server)
    assert fresh.keys() >= expected
    with old.start("dflash", DRAFT, draft, *flags) as server:
        _, before = seen(server)
        from_disk(server, new.target)
        answers, after = seen(server)
    assert answers == tokens
    for name in expected:
        assert not np.allclose(before[name], fresh[name]), name
        assert after[name] == pytest.approx(fresh[name], abs=1e-6), name
