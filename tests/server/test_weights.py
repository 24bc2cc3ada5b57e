"""A weight update reaches the target, and the draft only where it asks for that."""

import pytest
import torch

from specdial.operating.client import RequestError
from specdial.tools.gpucheck import tiny as tiny_files
from support import HAS_V1, architectures, fleet, gemma, since
from support.runs import ALWAYS, Flip, Request, draft_kv_gap, prompts, run
from support.updates import (
    from_disk,
    from_distributed,
    from_ipc,
    from_tensors,
    prefixed,
    recapture,
    rewritten,
    trained,
    weights_of,
)

REQUESTS = [Request(prompt, 24) for prompt in prompts(2)]


def serves(models, server):
    """Checks the tokens, and returns how many of them the draft gave."""
    result = run(server, REQUESTS, ALWAYS)
    assert result.tokens == models.greedy(REQUESTS)
    return result.accepted


@pytest.mark.parametrize("worker", fleet.EACH_CLASS)
def test_the_target_updates_alone_and_off_steps_graphs_and_the_fill_follow(tiny, tmp_path, worker):
    other = trained(tiny, tmp_path)
    assert other.greedy(REQUESTS) != tiny.greedy(REQUESTS)
    flags = [fleet.LARGEST_GRAPH, 2, "--context-length", 128]
    with tiny.start(worker, *flags, environment=fleet.GRAPHS) as server:
        accepted = serves(tiny, server)
        from_disk(server, other.target)
        assert server.probe("call", recapture)
        flipped = run(server, REQUESTS, Flip(0.5))
        assert flipped.tokens == other.greedy(REQUESTS)
        assert flipped.counters["switches"] >= 4
        assert flipped.accepted > 0
        assert all(step["graph"] for step in flipped.steps)
        filled, drafted = (run(server, REQUESTS, mode, watch_draft=True) for mode in (0, ALWAYS))
        assert draft_kv_gap(filled, drafted) < 1e-4
        from_tensors(server, weights_of(tiny.target))
        assert serves(tiny, server) == accepted


@pytest.mark.parametrize("worker", ["chain", *fleet.in_full_only("overlap")])
def test_the_draft_updates_when_asked(tiny, tmp_path, worker):
    target, sound = weights_of(tiny.target), weights_of(tiny.draft)
    # Its own embeddings must not replace the target's, which it shares.
    ruined = {**sound, "embed_tokens.weight": torch.ones(tiny_files.VOCABULARY, tiny_files.WIDTH)}
    ruined["d2t"] = torch.zeros_like(sound["d2t"])
    both = rewritten(tiny.target, tmp_path, target)
    with tiny.start(worker) as server:
        accepted = serves(tiny, server)
        rewritten(tiny.draft, both / "draft", ruined)
        from_disk(server, both)
        assert serves(tiny, server) < accepted / 2
        from_tensors(server, {**target, **prefixed(sound)}, bucket=True)
        assert serves(tiny, server) == accepted
        from_tensors(server, prefixed(ruined))
        assert serves(tiny, server) < accepted / 2
        if since("0.5.21"):
            from_tensors(server, {**ruined, **sound}, selector="draft")
            assert serves(tiny, server) == accepted
        for route in (from_distributed, from_ipc):
            route(server, prefixed(ruined))
            assert serves(tiny, server) < accepted / 2
            route(server, {**target, **prefixed(sound)})
            assert serves(tiny, server) == accepted

        other = trained(tiny, tmp_path / "other").target
        rewritten(tiny.draft, other / "draft", {"fc.weight": torch.ones(3, 3)})
        with pytest.raises(RequestError, match="did not load, so the target is as it was"):
            from_disk(server, other)
        serves(tiny, server)


@pytest.mark.parametrize("worker", ["overlap", *fleet.in_full_only("chain", "draft-model")])
def test_a_misspelt_tensor_of_the_draft_fails_the_update_and_changes_nothing(
    tiny, tmp_path, worker
):
    server = tiny.shared(worker)
    accepted, other = serves(tiny, server), trained(tiny, tmp_path).target
    draft = tiny.draft.with_name("small") if worker == "draft-model" else tiny.draft
    ruined = {name: each * 0 for name, each in weights_of(draft).items()}
    (name, *_) = (name for name in ruined if "down_proj" in name)
    ruined[name.replace("down", "dwon")] = ruined.pop(name)
    named = rf"no tensor named \S*dwon_proj.weight\. The nearest name is {name}"
    update = {**weights_of(other), **prefixed(ruined)}
    for bucket in (False, True):
        with pytest.raises(RequestError, match=named):
            from_tensors(server, update, bucket)
    with pytest.raises(RequestError, match=named):
        from_ipc(server, update)
    rewritten(draft, other / "draft", ruined)
    with pytest.raises(RequestError, match=named):
        from_disk(server, other)
    assert serves(tiny, server) == accepted


def test_a_tensor_that_the_draft_cannot_take_fails_the_update_and_the_server_lives(tiny):
    server = tiny.shared("overlap")
    accepted, table = serves(tiny, server), weights_of(tiny.target)["model.embed_tokens.weight"]
    with pytest.raises(RequestError, match=r"uses the target's tensor in place of draft\.embed"):
        from_tensors(server, {"draft.embed_tokens.weight": -table})
    with pytest.raises(RequestError, match="the target has none of these tensors"):
        from_tensors(server, {"model.embed_tokens.weight": -table, "fc.weight": torch.ones(3, 3)})
    if since("0.5.21"):
        with pytest.raises(RequestError, match="is for the draft, but the selector"):
            from_tensors(server, prefixed(weights_of(tiny.draft)), selector="target")
    assert serves(tiny, server) == accepted


@pytest.mark.full
def test_a_server_without_a_draft_model_refuses_its_tensors(tiny):
    with pytest.raises(RequestError, match="has no draft model"):
        from_tensors(tiny.shared("ngram"), prefixed(weights_of(tiny.draft)))


@pytest.mark.full
@pytest.mark.skipif(HAS_V1, reason="these releases refuse it")
def test_a_part_of_gemmas_assistant_leaves_its_sorted_head_alone(tmp_path):
    models = gemma.Models(tmp_path, centroids=True)
    weights = weights_of(models.draft)
    weights["masked_embedding.token_ordering"] = torch.arange(tiny_files.VOCABULARY).roll(1)
    tiny_files.save_weights(models.draft / "model.safetensors", weights)
    with models.start("overlap", "--skip-server-warmup") as server:
        accepted = serves(models, server)
        from_tensors(server, {"draft.pre_projection.weight": weights["pre_projection.weight"]})
        assert serves(models, server) == accepted > 0
        from_tensors(server, prefixed(weights))
        assert serves(models, server) == accepted


@pytest.mark.full
@pytest.mark.parametrize("worker", fleet.OTHERS)
def test_other_methods(tiny, tmp_path, worker):
    other = trained(tiny, tmp_path)
    with tiny.start(worker) as server:
        accepted = serves(tiny, server)
        from_tensors(server, weights_of(other.target))
        serves(other, server)
        from_disk(server, tiny.target)
        assert serves(tiny, server) == accepted


@pytest.mark.full
def test_the_head_of_a_token_map_follows_the_target(tmp_path):
    models = fleet.Models(*architectures.eagle(tmp_path)[:2])
    weights = weights_of(models.target)
    weights["lm_head.weight"] = weights["lm_head.weight"].roll(1, 0)
    other = fleet.Models(rewritten(models.target, tmp_path / "other", weights), models.draft)
    torch.save(list(range(3, 120)), tmp_path / "map.pt")
    flags = ["--speculative-algorithm", "EAGLE", "--speculative-token-map", tmp_path / "map.pt"]
    with models.start("chain", *flags) as server:
        accepted = serves(models, server)
        from_disk(server, other.target)
        assert serves(other, server) > accepted / 2 > 0


@pytest.mark.full
@pytest.mark.parametrize("worker", ["chain", "overlap"])
def test_mtp_follows_its_targets_checkpoint_on_every_route(tmp_path, worker):
    target, draft, algorithm = architectures.grouped_attention_with_a_useful_mtp(tmp_path)
    models = fleet.Models(target, draft, "--speculative-algorithm", algorithm)
    sound = weights_of(target)
    ruined = {name: -weight if "eh_proj" in name else weight for name, weight in sound.items()}
    with models.start(worker) as server:
        accepted = serves(models, server)
        for route in (from_tensors, from_distributed, from_ipc):
            route(server, ruined)
            assert serves(models, server) < accepted / 2
            from_disk(server, target)
            assert serves(models, server) == accepted
        with pytest.raises(RequestError, match="has its draft in the target's checkpoint"):
            from_tensors(server, prefixed(ruined))
