"""What becomes of a depth whose graphs cannot be captured, or take more than was reserved."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from specdial.errors import SpecdialError
from specdial.runtime.graphs import footprint
from specdial.runtime.graphs.capture import Capture
from specdial.runtime.graphs.memory import Setup, estimate
from specdial.runtime.graphs.plan import GraphPlan, Stock
from specdial.tools.simulation.server import GRAPH_SIZES, TARGET

GIB = 1 << 30
WIDTHS = {depth: depth + 1 for depth in (0, 1, 2, 3, 5, 7)}
PLAN = GraphPlan(GRAPH_SIZES, WIDTHS, dict.fromkeys((1, 2, 3, 5, 7), 128), 512, Stock(3))
SETUP = Setup(TARGET, replace(TARGET, layers=1))


class Device:
    """Each depth takes `factor` times its estimate."""

    def __init__(self, monkeypatch, factor=1, failing=(), plan=PLAN):
        self.factor, self.failing = factor, list(failing)
        self.size, self.held, self.built, self.discarded = 12 * GIB, 0, [], []
        monkeypatch.setattr(footprint, "held_bytes", lambda _: self.held)
        monkeypatch.setattr(footprint, "free_bytes", lambda _: self.size - self.held)
        alone = SimpleNamespace(world_size=1, rank_in_group=0)
        self.capture = Capture(plan, SETUP, "cuda", lambda: alone)

    def make(self, depth):
        if depth in self.failing:
            self.failing.remove(depth)
            raise Exception("Capture cuda graph failed: no such kernel\nSome advice.")
        self.held += self.factor * estimate(self.capture.plan, SETUP).by_depth[depth]
        assert self.held < self.size
        self.built.append(depth)

    def build(self, *more):
        self.capture.build(self.make, self.discarded.append, *more)
        return self.capture


def test_a_right_estimate_costs_nothing_and_off_comes_first(monkeypatch):
    device = Device(monkeypatch)
    capture = device.build()
    assert device.built == [0, 3, 1, 2, 5]
    assert (capture.plan, capture.dropped, capture.taken) == (PLAN, {}, device.held)


@pytest.mark.parametrize("factor", [2, 4, 8])
def test_a_wrong_estimate_costs_reach(monkeypatch, caplog, factor):
    device = Device(monkeypatch, factor)
    capture = device.build()
    assert device.held <= device.size / 2
    assert capture.plan.reach(0) == 512
    assert capture.plan.reach(5) < 128 or capture.dropped[5] == "has no memory left for its graphs"
    assert "graphs take more memory than was reserved" in caplog.text or capture.dropped
    assert set(device.built) == {0, 1, 2, 3, 5} - capture.dropped.keys()


@pytest.mark.parametrize("alignment", [16, 32])
def test_a_depth_is_dropped_where_ranks_can_share_no_smaller_batch(monkeypatch, alignment):
    device = Device(monkeypatch, plan=replace(PLAN, alignment=alignment))
    monkeypatch.setattr(footprint, "free_bytes", lambda _: 1)
    assert device.build().dropped.keys() == {1, 2, 3, 5}


def test_memory_that_only_the_device_shows_as_gone_ends_the_captures(monkeypatch):
    device = Device(monkeypatch)
    monkeypatch.setattr(footprint, "free_bytes", lambda _: (12 - 3 * len(device.built)) * GIB)
    assert device.build().dropped.keys() == {1, 2, 5}


def test_a_depth_that_fails_is_dropped_and_the_rest_are_built(monkeypatch, caplog):
    device = Device(monkeypatch, failing=[1])
    why = "could not be captured (Capture cuda graph failed: no such kernel)"
    assert device.build().dropped == {1: why}
    assert (device.built, device.discarded) == ([0, 3, 2, 5], [1])
    assert f"depth 1 {why}, and will not be used" in caplog.text


def test_an_off_step_that_fails_gives_way_to_another_kind(monkeypatch, caplog):
    device = Device(monkeypatch, failing=[0])
    assert device.build(lambda: True).dropped == {}
    assert device.built[0] == 0 and "verify pass runs while off" in caplog.text


def test_without_an_off_step_the_launch_ends_and_names_the_cause(monkeypatch):
    with pytest.raises(SpecdialError, match=r"no such kernel.*lower --max-running-requests"):
        Device(monkeypatch, failing=[0]).build()
