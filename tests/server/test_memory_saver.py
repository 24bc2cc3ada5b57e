"""A trainer releases the server's memory and sends the target's weights. The draft stays whole.

The stand-in for torch_memory_saver scrambles all that is released without a backup.
"""

import contextlib

import pytest
import torch

from support import HAS_V1, architectures, families, fleet, gemma, since
from support.runs import ALWAYS, THRESHOLD, prompts, run, wave
from support.updates import over_a_release, scrambled, trained, unbiased, weights_of, with_a_mask

# The second prompt is longer than the first request ever gets, so a batch has unwritten slots.
WAVE = wave([*prompts(1), *prompts(1, 1, 60, 60), *prompts(1, 2)], long=30, short=6)
SAVER = ["--enable-memory-saver", "--skip-server-warmup", "--context-length", 128]
GRAPHS = {**fleet.GRAPHS, "SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1"}
newest = pytest.mark.skipif(not since("1.0.1"), reason="other releases lack it")


@contextlib.contextmanager
def start(models, worker, *flags, graphs=False, environment=None):
    sizes = [fleet.LARGEST_GRAPH, 3] if graphs else []
    variables = GRAPHS if graphs else environment
    with models.start(worker, *SAVER, *sizes, *flags, environment=variables) as server:
        server.generate([WAVE[0].prompt], {"max_new_tokens": 2})  # 0.5.9 is deaf until then.
        yield server


def served(server):
    """Tokens and accepted drafts, with speculation off for a while and then always on."""
    switched, always = run(server, WAVE, THRESHOLD), run(server, WAVE, ALWAYS)
    assert switched.modes == [True, False, True]
    return [(each.tokens, each.accepted) for each in (switched, always)]


def assert_whole_after_a_release(server, target):
    before = served(server)
    assert all(accepted > 0 for _, accepted in before)
    over_a_release(server, weights_of(target))
    assert served(server) == before


@pytest.mark.parametrize("worker", fleet.EACH_CLASS)
def test_the_draft_and_every_graph_last_through_an_rl_loop(tiny, tmp_path, worker):
    other = trained(tiny, tmp_path)
    with start(tiny, worker, graphs=True) as server:
        before = served(server)
        over_a_release(server, weights_of(other.target))
        for tokens, accepted in served(server):
            assert tokens == other.greedy(WAVE) != tiny.greedy(WAVE)
            assert accepted > 0
        over_a_release(server, weights_of(tiny.target))
        assert served(server) == before
        assert server.status()["fill_graph_steps"] > 0 or HAS_V1


def test_a_draft_model_catches_up_in_a_cache_that_was_released(tiny):
    with start(tiny, "draft-model") as server:
        assert_whole_after_a_release(server, tiny.target)
        assert server.status()["caught_up_tokens"] > 0


@pytest.mark.full
def test_the_stand_in_loses_the_draft_of_a_stock_server(tiny):
    """Or else the other tests would show nothing."""
    with tiny.start("overlap", *SAVER, threshold=None) as server:
        assert server.probe("call", scrambled) == set()
        server.call("/release_memory_occupation", {})
        server.call("/resume_memory_occupation", {})
        assert server.probe("call", scrambled) == {"target", "draft", "KV cache", "table of slots"}


@pytest.mark.full
@pytest.mark.parametrize("worker", sorted({"ngram", "lookup"} & fleet.OTHERS.keys()))
def test_methods_without_a_draft(tiny, worker):
    with start(tiny, worker) as server:
        assert_whole_after_a_release(server, tiny.target)


@newest
@pytest.mark.full
@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_block_drafts_and_what_is_derived_from_them(tiny, tmp_path, method):
    if method == "dflash":
        draft = with_a_mask(tmp_path / "draft", tiny.target)
    else:
        draft = unbiased(tmp_path / "draft", method, tiny.target)
    with start(tiny, method, "--speculative-draft-model-path", draft, graphs=True) as server:
        assert_whole_after_a_release(server, tiny.target)


@pytest.mark.full
def test_an_mtp_layer_that_the_trainer_does_not_send(tmp_path):
    target, draft, algorithm = architectures.grouped_attention_with_a_useful_mtp(tmp_path)
    models = fleet.Models(target, draft, "--speculative-algorithm", algorithm)
    weights = weights_of(target)
    (layer,) = {name.partition("eh_proj")[0] for name in weights if "eh_proj" in name}
    with start(models, "overlap") as server:
        before = served(server)
        over_a_release(server, {k: v for k, v in weights.items() if not k.startswith(layer)})
        assert served(server) == before
        assert all(accepted > 0 for _, accepted in before)


@pytest.mark.full
def test_eagle_with_a_token_map(tmp_path):
    models = fleet.Models(*architectures.eagle(tmp_path)[:2])
    torch.save(list(range(3, 120)), tmp_path / "map.pt")
    flags = ["--speculative-algorithm", "EAGLE", "--speculative-token-map", tmp_path / "map.pt"]
    with start(models, "chain", *flags) as server:
        assert_whole_after_a_release(server, models.target)


@newest
@pytest.mark.full
def test_gemmas_assistant(tmp_path):
    models = gemma.Models(tmp_path, centroids=True)
    with start(models, "overlap") as server:
        assert_whole_after_a_release(server, models.target)


@newest
@pytest.mark.full
def test_a_hybrids_states_with_lookup_beside_the_draft(tmp_path):
    target, draft, algorithm = families.qwen3_next(tmp_path)
    flags = ["--speculative-algorithm", algorithm, "--max-mamba-cache-size", 64, *fleet.LOOKUP]
    variables = {"SGLANG_MAMBA_CONV_DTYPE": "float32"}
    with start(fleet.Models(target, draft), "overlap", *flags, environment=variables) as server:
        assert_whole_after_a_release(server, target)
