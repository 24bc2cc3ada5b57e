"""The stand-in for FlashAttention 3: right where the kernel is, and strict where it is."""

import pytest
import torch
from torch.testing import assert_close

from specdial.cpu import graphs
from specdial_dev.cpu import flash_attention as fa
from support.attention_cases import (
    HEADS,
    KEYS,
    KV_HEADS,
    QUERIES,
    SCALE,
    WIDTH,
    breach,
    causal,
    expected,
    int32,
    offsets,
    scores,
    tensors,
)

pytestmark = pytest.mark.once
Q, K, V = tensors()
CAUSAL = list(map(causal, QUERIES, KEYS))
PAGES, ROOM = 40, 12


def paged(page_size=1):
    """Pages are shuffled, and whatever the kernel must not read is NaN or out of bounds."""
    k_cache, v_cache = torch.full((2, PAGES, page_size, KV_HEADS, WIDTH), torch.nan)
    table = torch.full((len(KEYS), ROOM // page_size), PAGES, dtype=torch.int32)
    free = torch.randperm(PAGES, generator=torch.Generator().manual_seed(0)).tolist()
    for row, (k, v) in enumerate(zip(K.split(KEYS), V.split(KEYS), strict=True)):
        for column, (keys, values) in enumerate(
            zip(k.split(page_size), v.split(page_size), strict=True)
        ):
            page = table[row, column] = free.pop()
            k_cache[page, : len(keys)], v_cache[page, : len(keys)] = keys, values
    return {
        **{"q": Q, "k_cache": k_cache, "v_cache": v_cache, "page_table": table},
        **{"cache_seqlens": int32(KEYS), "cu_seqlens_q": offsets(QUERIES), "max_seqlen_q": 5},
        **{"softmax_scale": SCALE, "causal": True},
    }


def attend(**changes):
    return fa.flash_attn_with_kvcache(**{**paged(), **changes})


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("window", [None, 2])
def test_paged_attention(page_size, window):
    out = attend(**paged(page_size), window_size=(window or -1, 0))
    masks = [causal(*sizes, window) for sizes in zip(QUERIES, KEYS, strict=True)]
    assert_close(out, expected(Q, K, V, masks))


@pytest.mark.parametrize("is_causal", [True, False])
def test_ragged_attention(is_causal):
    lengths = offsets(QUERIES), offsets(KEYS), max(QUERIES), max(KEYS)
    out = fa.flash_attn_varlen_func(Q, K, V, *lengths, softmax_scale=SCALE, causal=is_causal)
    assert_close(out, expected(Q, K, V, [mask | (not is_causal) for mask in CAUSAL]))


def test_a_cap_and_sinks():
    sinks = torch.linspace(-1, 2, HEADS)
    capped = 2 * torch.tanh(scores(Q, K) / 2)
    capped.masked_fill_(~torch.block_diag(*CAUSAL), -torch.inf)
    with_sink = torch.cat([capped, sinks[:, None, None].expand(-1, len(Q), 1)], -1)
    values = V.repeat_interleave(HEADS // KV_HEADS, 1)
    wanted = torch.einsum("hqk,khw->qhw", with_sink.softmax(-1)[..., :-1], values)
    out, lse = attend(softcap=2.0, sinks=sinks, return_softmax_lse=True)
    assert_close((out, lse), (wanted, with_sink.logsumexp(-1)))


def test_latent_attention_has_a_second_query_for_the_values():
    qv = Q.flip(0)
    assert_close(attend(qv=qv), expected(torch.cat([Q, qv], -1), torch.cat([K, V], -1), V, CAUSAL))


@pytest.mark.parametrize("split", [0, 4])
def test_two_halves_merge_into_the_whole(split):
    """As SGLang verifies a tree: the prefix, then the nodes. A prefix may be empty."""
    halves = []
    for part in (slice(split), slice(split, None)):
        count = len(K[part])
        lengths = offsets([len(Q)]), offsets([count]), len(Q), count
        out, lse = fa.flash_attn_varlen_func(
            Q, K[part], V[part], *lengths, softmax_scale=SCALE, return_softmax_lse=True
        )
        halves += [out, lse.T.contiguous()]
    whole = expected(Q, K, V, [torch.ones(len(Q), len(K), dtype=torch.bool)])
    assert_close(fa.merge_state_v2(*halves), (whole, scores(Q, K).logsumexp(-1).T))
    with breach("merge shape"):
        fa.merge_state_v2(halves[0], lse, *halves[2:])
    with breach("merge stride"):
        fa.merge_state_v2(halves[0], lse.T, *halves[2:])


def narrow(name):
    return paged()[name][..., :12].contiguous()


BREACHES = [
    ("index type", {"cache_seqlens": torch.tensor(KEYS)}),
    ("index type", {"cu_seqlens_q": offsets(QUERIES).long()}),
    ("index type", {"page_table": paged()["page_table"].long()}),
    ("index stride", {"cu_seqlens_q": offsets(QUERIES).repeat_interleave(2)[::2]}),
    ("batch size", {"cache_seqlens": int32([*KEYS, 1])}),
    ("batch size", {"page_table": paged()["page_table"][:2]}),
    ("rising offsets", {"cu_seqlens_q": int32([0, 4, 3, 8])}),
    ("offsets in bounds", {"q": Q[:5]}),  # lengths that a wider graph left behind
    ("longest request", {"max_seqlen_q": 4}),
    ("longest request", {"max_seqlen_q": None}),
    ("keys in the table", {"cache_seqlens": int32([7, ROOM + 1, 5])}),
    ("pages in bounds", {"cache_seqlens": int32([8, 12, 5])}),
    ("planned batch", {"scheduler_metadata": torch.zeros(17, dtype=torch.int32)}),
    ("value type", {"q": Q.bfloat16()}),
    ("head stride", {"q": Q.repeat_interleave(2, -1)[..., ::2]}),
    ("head shape", {"q": Q[:, :3]}),
    ("head shape", {"qv": Q[:5]}),
    ("head width", {name: narrow(name) for name in ("q", "k_cache", "v_cache")}),
    ("output", {"out": torch.empty(5, HEADS, WIDTH)}),
]


@pytest.mark.parametrize(("rule", "changes"), BREACHES, ids=[rule for rule, _ in BREACHES])
def test_a_breach_is_named(rule, changes):
    with breach(rule):
        attend(**changes)


def test_an_option_that_is_not_imitated_is_refused():
    with pytest.raises(NotImplementedError, match="has no k_descale"):
        attend(k_descale=torch.ones(3, KV_HEADS))


def test_a_replay_reads_the_lengths_again_but_keeps_the_host_numbers():
    starts = offsets([1, 1, 1])
    schedule = fa.get_scheduler_metadata(batch_size=3, cu_seqlens_q=starts)
    arguments = {**paged(), "cu_seqlens_q": starts, "scheduler_metadata": schedule}
    graph = graphs.ImitatedGraph()
    with graphs.capture(graph):
        out = fa.flash_attn_with_kvcache(**arguments)

    starts.copy_(offsets(QUERIES))
    with breach("planned batch"):
        graph.replay()
    schedule.copy_(fa.get_scheduler_metadata(batch_size=3, cu_seqlens_q=starts))
    graph.replay()
    assert_close(out, expected(Q, K, V, CAUSAL))

    starts.copy_(offsets([1, 7, 1]))
    with breach("longest request"):
        graph.replay()
