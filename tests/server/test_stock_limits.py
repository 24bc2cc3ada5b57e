"""Code of SGLang's that must not follow the cap and the draft width that specdial chose."""

import functools
import json

import pytest

from support import HAS_V1, architectures, fleet, limits, since

one_worker = pytest.mark.skipif(HAS_V1, reason="only later releases have this")
AUTO = ["--speculative-disable-batch-threshold", "auto"]
WIDTH = 6 if since("1.0.1") else 4  # before that, auto keeps SGLang's depth for a target with MLA


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    """The flags of a launch that leaves the cap and the draft's shape to SGLang."""
    target, draft, _ = architectures.latent_attention_with_mtp(tmp_path_factory.mktemp("latent"))
    flags = ["--model-path", target, "--speculative-draft-model-path", draft, "--dtype", "float32"]
    return [*flags, "--speculative-algorithm", "EAGLE", fleet.LARGEST_GRAPH, 256]


@one_worker
@pytest.mark.parametrize(
    ("more", "served"),
    [
        (fleet.attention_dp(4), (4 * 256, WIDTH)),
        (["--max-running-requests", 100], (100, WIDTH)),
        (
            ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 4})],
            (256, 5),
        ),
    ],
)
def test_gather_buffers_have_the_rows_that_stock_gives_them(mtp, more, served):
    stock, _ = limits.after_launch(limits.gather_rows, [*mtp, *more])
    assert limits.after_launch(limits.gather_rows, [*mtp, *more, *AUTO]) == (stock, served)


def with_and_without(read, flags):
    return limits.after_launch(read, [*flags, *AUTO]), limits.after_launch(read, flags)


@one_worker
def test_a_decode_server_keeps_stocks_room_for_activations(mtp):
    flags = [*mtp, *fleet.attention_dp(8), "--disaggregation-mode", "decode"]
    assert with_and_without(limits.activation_reserve, flags) == (10 * 1024, 10 * 1024)


@one_worker
def test_the_pcie_all_reduce_holds_a_plain_servers_largest_step_and_no_more(mtp):
    assert with_and_without(limits.reduced_rows, mtp) == (256, 48 * 4)


@pytest.mark.skipif(not since("1.0.1"), reason="only this release has them")
def test_gathers_of_hidden_states_and_of_the_indexers_keys_have_stocks_rows(mtp):
    assert with_and_without(limits.hidden_gather_rows, mtp) == (256 * 4, 256 * 4)
    assert with_and_without(limits.indexer_merge_rows, mtp) == ([48 * 4] * 3, [48 * 4] * 3)


@pytest.mark.skipif(not since("0.5.12"), reason="only later releases have them")
def test_ngram_embeddings_have_room_for_a_verify_that_is_longer_than_a_chunk(mtp):
    assert with_and_without(limits.ngram_rows, mtp) == (256 * WIDTH, 512)


@one_worker
@pytest.mark.parametrize(
    "names",
    [
        {"module": "verify_splitkv", "function": "verify_splitkv_fwd", "kernel": "VerifySplitKV"},
        {"module": "verify_mla", "function": "verify_shared_kv_fwd", "kernel": "VerifyMLA"},
    ],
)
def test_tritons_verify_keeps_no_scratch(mtp, names):
    read = functools.partial(limits.triton_scratch, **names)
    assert with_and_without(read, mtp) == (([3, 5], 0), ([48, 48], 2))


@one_worker
def test_kda_commits_its_state_after_every_verify(mtp):
    flags = [*mtp, "--disable-radix-cache"]
    assert limits.after_launch(limits.kda_fuses_accept, flags)
    assert not limits.after_launch(limits.kda_fuses_accept, [*flags, *AUTO])
