import pytest
import torch

from specdial.errors import SpecdialError
from specdial.runtime.graphs.variant import Variant


class Worker:
    shared = "of the class"

    def __init__(self):
        self.depth = 3
        self.graphs = {1: torch.zeros(2)}
        self.sizes = [torch.zeros(2)]
        self.seen = {1}


def test_assigned_new_and_shadowing_attributes_hold_only_inside_it():
    worker, variant = Worker(), Variant()
    before = dict(vars(worker))
    with variant.recording(worker):
        worker.depth, worker.added, worker.shared = 1, "new", "its own"
        worker.graphs = {}
    for _ in range(2):
        assert vars(worker).keys() == before.keys()
        assert (worker.depth, worker.shared) == (3, "of the class")
        assert worker.graphs is before["graphs"]
        with variant:
            assert (worker.depth, worker.added, worker.shared) == (1, "new", "its own")
            assert worker.graphs == {}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("depth", lambda worker: delattr(worker, "depth")),
        ("graphs", lambda worker: worker.graphs.update({1: torch.zeros(2)})),
        ("sizes", lambda worker: worker.sizes.append(4)),
        ("seen", lambda worker: worker.seen.clear()),
    ],
)
def test_a_change_that_it_cannot_undo_is_refused_by_name(name, change):
    worker = Worker()
    refused = pytest.raises(SpecdialError, match=f"cannot undo SGLang's change to Worker.{name}")
    with refused, Variant().recording(worker):
        change(worker)
