"""What needs `specdial_dev` says so where only the wheel is installed."""

import sys

import pytest

from specdial.errors import SpecdialError
from specdial.releases.common import cpu_backends


@pytest.mark.parametrize("name", ["fa3", "flashinfer"])
def test_a_gpu_backends_stand_in_needs_a_clone(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "specdial_dev", None)
    with pytest.raises(SpecdialError, match=f"the {name} attention backend needs a clone"):
        cpu_backends.SUPPLIES[name]()
