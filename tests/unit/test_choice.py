"""Which upkeep and off step a server gets. Every server of the suite also checks its forecast."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from specdial.catalog import methods
from specdial.runtime.upkeep.choice import Facts, Verifier, choose

VERIFIER = Verifier("fa3", False, False, False, False)


def draft(**config):
    config = SimpleNamespace(**{"architectures": ["AnyDraft"], "num_hidden_layers": 1, **config})
    return SimpleNamespace(
        hf_config=config,
        hf_text_config=config,
        quantization=None,
        dtype=torch.bfloat16,
        is_hybrid_swa=False,
    )


def facts(algorithm="EAGLE3", **changes):
    target = SimpleNamespace(is_multimodal=False)
    usual = Facts(methods.named(algorithm), target, draft(), ["fa3"], torch.bfloat16)
    return replace(usual, **{"verifier": VERIFIER, **changes})


@pytest.mark.parametrize(
    ("algorithm", "upkeep"), [("EAGLE3", "fill"), ("STANDALONE", "catch-up"), ("NGRAM", "none")]
)
def test_each_method_gets_its_own_upkeep(algorithm, upkeep):
    assert choose(facts(algorithm))[:4] == (upkeep, None, "decode", None)


@pytest.mark.parametrize("verifier", [VERIFIER, None])
@pytest.mark.parametrize(
    "changes",
    [
        {"kv_dtype": torch.float8_e5m2},
        {"draft_pool": "HybridLinearKVPool"},
        {"draft": draft(num_hidden_layers=61, num_nextn_predict_layers=1)},
        {"target": SimpleNamespace(is_multimodal=True)},
    ],
)
def test_any_draft_of_one_layer_is_filled_by_rows(changes, verifier):
    choice = choose(facts(**changes, verifier=verifier))
    assert choice == ("fill", None, "decode", None, "rows")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"draft": draft(index_topk=2048)}, "sparse attention"),
        ({"draft_backends": ["fa3", "aiter"]}, "the aiter attention backend"),
        ({"draft_pool": "SWAKVPool"}, "cannot write its cache in a SWAKVPool"),
        ({"shards_slots": True}, "shards its slots"),
    ],
)
def test_where_rows_will_not_do_only_the_later_worker_has_a_fill(changes, reason):
    choice = choose(facts(**changes))
    assert (choice.upkeep, choice.fill_form) == ("fill", "cut extend")
    earlier = choose(facts(**changes, verifier=None))
    assert earlier.upkeep == "extend"
    assert reason in earlier.upkeep_reason


@pytest.mark.parametrize(
    ("algorithm", "changes", "reason"),
    [
        ("EAGLE3", {"draft": draft(num_hidden_layers=2)}, "more than one layer"),
        ("EAGLE3", {"canary": True}, "canary"),
        ("STANDALONE", {"attn_dp_size": 2}, "DP ranks"),
        ("STANDALONE", {"disaggregation_mode": "decode"}, "copied elsewhere"),
        ("STANDALONE", {"draft_pool": "SWAKVPool"}, "cannot catch up in a SWAKVPool"),
    ],
)
def test_a_draft_that_is_kept_warm_still_gets_a_decode_step(algorithm, changes, reason):
    choice = choose(facts(algorithm, **changes))
    assert reason in choice.upkeep_reason
    assert (choice.upkeep, *choice[2:]) == ("extend", "decode", None, None)
    assert choose(facts(algorithm, **changes, verifier=None)) == choice


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"wanted": "verify"}, "SPECDIAL_OFF_STEP"),
        ({"backend": "wave"}, "wave"),
        ({"compresses": True}, "KV pool"),
        ({"host_cursors": True}, "--enable-linear-replayssm"),
        ({"ngram_embeddings": True}, "n-gram embeddings"),
        ({"two_batch_overlap": True}, "two-batch"),
        ({"plan_stream": True}, "plan stream"),
    ],
)
def test_a_target_that_cannot_decode_keeps_its_fill(changes, reason):
    choice = choose(facts(verifier=replace(VERIFIER, **changes)))
    assert choice[:3] == ("fill", None, "verify")
    assert reason in choice.off_step_reason
