"""At full size our flags cost a launch next to nothing. Each figure is counted, with no GPU."""

import functools
import sys

import pytest

from support import manual, overruns, since
from support.counting import AUTO, LAUNCHES, STOCK, THRESHOLD, count

pytestmark = [
    pytest.mark.once,
    pytest.mark.skipif(not since("1.0.1"), reason="the count follows the start-up of 1.0.1"),
]

MODES = {"auto": AUTO, "threshold": THRESHOLD}
BY_DEFAULT = {
    ("qwen3-8b-dflash-ring", "auto"),
    ("glm-5-dp", "auto"),
}
CASES = [
    pytest.param(name, mode, marks=[] if (name, mode) in BY_DEFAULT else pytest.mark.full)
    for name in LAUNCHES
    for mode in MODES
    # A threshold asks for a Mamba-2 state for every guess of 32 requests, as docs/support.md says.
    if (name, mode) != ("nemotron-30b-plain", "threshold")
]
QWEN = LAUNCHES["qwen3-8b-eagle3"]
GIB = 1 << 30


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_a_launch_starts_and_keeps_its_kv_cache(name, mode):
    stock, ours = count(LAUNCHES[name], STOCK), count(LAUNCHES[name], MODES[mode])
    assert stock.started, stock.log
    assert ours.started, ours.log
    assert ours.cap >= stock.cap
    assert ours.outside - stock.outside <= ours.reserve
    kept = ours.kv_tokens / stock.kv_tokens
    assert kept >= 0.97
    assert kept == pytest.approx(ours.forecast.kv_share, abs=0.01)
    assert ours.forecast.target_graphs <= 130  # batch sizes, of which a few models have two graphs
    assert 0 < ours.target_graphs <= (130 if LAUNCHES[name].gpu == "h200" else 260)


@pytest.mark.full
@pytest.mark.parametrize(
    "row", manual.rows("docs/benchmarks.md", "Launch"), ids=lambda row: row["Launch"].strip("`")
)
def test_the_manual_has_the_counted_figures(row):
    name, *shown = row.values()
    launch = LAUNCHES[name.strip("`")]
    stock, auto, threshold = (count(launch, mode) for mode in (STOCK, AUTO, THRESHOLD))
    kept = [f"{ours.kv_tokens / stock.kv_tokens:.3f}" for ours in (auto, threshold)]
    pairs = [f"{stock.cap}, {auto.cap}", f"{stock.target_graphs}, {auto.target_graphs}"]
    assert shown == [launch.gpu.upper(), *pairs, *kept]


def without_the_saver():
    """Its package needs a GPU, and changes nothing of what is allocated."""
    from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

    from specdial_dev.cpu import memory_saver

    sys.modules["torch_memory_saver"] = memory_saver
    idle = TorchMemorySaverAdapter.create(enable=False)
    TorchMemorySaverAdapter.create = staticmethod(lambda enable: idle)


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["qwen3-8b-eagle3", "qwen3-8b-dflash-ring", "deepseek-v3-b200", "nemotron-30b-plain"]
)
def test_the_memory_saver_is_left_with_little_more_than_stock(name):
    launch = LAUNCHES[name].but("--enable-memory-saver")
    stock, ours = (count(launch, mode, before=without_the_saver) for mode in (STOCK, AUTO))
    assert ours.started, ours.log
    assert ours.cap >= stock.cap
    assert 0 < ours.outside - stock.outside <= ours.reserve <= GIB
    assert "stay on the device when its memory is released" in ours.log


@pytest.mark.full
def test_graphs_that_take_far_more_than_their_estimate_cost_reach_and_not_the_launch():
    sound = count(QWEN, AUTO)
    ours = count(QWEN, AUTO, before=functools.partial(overruns.each_graph_takes, 128 << 20))
    assert ours.started, ours.log
    assert "has no memory left for its graphs, and will not be used" in ours.log
    assert 23 < ours.target_graphs < sound.target_graphs
    assert ours.kv_tokens == sound.kv_tokens
