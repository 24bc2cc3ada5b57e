"""The count itself: its figures are held against sizes that can be worked out by hand."""

import fnmatch
import re

import pytest
import torch

from support import since
from support.counting import AUTO, FAMILIES, LAUNCHES, STOCK, UNCOUNTED, count

pytestmark = [
    pytest.mark.once,
    pytest.mark.skipif(not since("1.0.1"), reason="the count follows the start-up of 1.0.1"),
]

GIB = 1 << 30
QWEN = LAUNCHES["qwen3-8b-eagle3"]
# A plain server leaves out the MTP layer. In this small model, that layer's experts are 4% of it.
UNLOADED = {"nemotron-30b-plain": 128 * 2 * 2688 * 1856 * 2}  # experts, matrices, shape, bfloat16


def allocate_and_free(scheduler):
    """What each of torch's three readers says, beyond what it said at first."""

    def read():
        free, total = torch.cuda.mem_get_info()
        return total - free, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    def note(step):
        seen[step] = {now - then for now, then in zip(read(), at_first, strict=True)}

    at_first, seen = read(), {}
    first = torch.zeros(GIB, dtype=torch.uint8, device="cuda")
    note("one")
    view, on_host = first[::2], torch.zeros(GIB, dtype=torch.uint8)
    note("a view, and a tensor on the host")
    second = on_host.to("cuda")
    note("two")
    second.set_(first.untyped_storage(), 0, (8,), (1,))
    note("the second pointed at the first")
    del first, view
    note("only the second left")
    del second
    note("none")
    try:
        torch.empty(200 * GIB, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        note("too large")
    return seen


@pytest.fixture(scope="module")
def qwen():
    return count(QWEN, AUTO, after=allocate_and_free)


def test_each_storage_counts_once_until_it_is_freed(qwen):
    assert qwen.started, qwen.log
    assert qwen.seen == {
        "one": {GIB},
        "a view, and a tensor on the host": {GIB},
        "two": {2 * GIB},
        "the second pointed at the first": {GIB},
        "only the second left": {GIB},
        "none": {0},
        "too large": {0},
    }


def test_the_weights_and_the_pool_have_their_real_sizes(qwen):
    assert qwen.weights == pytest.approx(QWEN.model.size + QWEN.draft.size, rel=0.01)
    token_bytes = (36 + 1) * 2 * 8 * 128 * 2  # layers, K and V, heads, width, bfloat16
    assert qwen.pool == pytest.approx(qwen.kv_tokens * token_bytes, rel=0.001)


def test_the_reserve_is_the_one_in_the_log(qwen):
    assert re.search(rf"specdial: .*\b{qwen.reserve >> 20} MiB", qwen.log), qwen.log
    assert qwen.reserve > 0


def test_the_graphs_are_counted_by_kind(qwen):
    assert qwen.target_graphs == qwen.forecast.target_graphs
    assert qwen.graphs["EAGLEDraft"] and qwen.graphs["EAGLEDraftExtend"]


def break_the_loader():
    from sglang.srt.model_executor.model_runner import ModelRunner

    def load_model(runner):
        raise OSError("The disk is gone.")

    ModelRunner.load_model = load_model


def test_an_injected_fault_ends_that_launch():
    broken = count(QWEN, before=break_the_loader)
    assert broken.error == "OSError: The disk is gone."
    assert "in load_model" in broken.log


@pytest.mark.full
def test_the_gather_buffers_of_the_target_and_the_draft_are_counted():
    stock = count(LAUNCHES["glm-5-dp"], STOCK)
    gathers = sum(size for (_, line), size in stock.sites.items() if "symm_mem_ag" in line)
    assert gathers == 2 * 48 * 6 * 154880 * 2  # models, requests, tokens, vocabulary, bfloat16


def test_a_family_has_launches_or_a_reason():
    assert not FAMILIES.keys() & UNCOUNTED.keys()
    assert all(UNCOUNTED.values())
    for name, family in FAMILIES.items():
        assert fnmatch.filter(LAUNCHES, family.launches), name


@pytest.mark.full
@pytest.mark.parametrize("name", LAUNCHES)
def test_stock_speculation_starts_with_all_of_the_checkpoint(name):
    """The ranks share most weights out, and each has the rest whole."""
    launch = LAUNCHES[name]
    stock = count(launch, STOCK)
    assert stock.started, stock.log
    size = launch.model.size + (launch.draft.size if launch.draft else 0)
    share = (size - UNLOADED.get(name, 0)) / launch.ranks
    assert 0.97 * share <= stock.weights <= 1.3 * share
    assert stock.pool and stock.kv_tokens and stock.target_graphs
    assert stock.reserve == 0
