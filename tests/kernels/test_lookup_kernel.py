"""Lookup's Triton kernels, under the interpreter, against its torch version."""

import subprocess
import sys

import pytest
import torch

from specdial.cpu import interpreter
from specdial.runtime.lookup import kernel, scan
from specdial.runtime.lookup.proposer import Lookup
from specdial.wrapping import swapped
from support.lookups import random_query


@pytest.fixture(autouse=True)
def small_blocks():
    """So that a short text spans several programs, and more scores than are read at once."""
    interpreter.install()
    with swapped(kernel, BLOCK=32, SCORES=2):
        yield


@pytest.mark.parametrize("seed", range(8))
def test_the_kernels_give_the_torch_versions_guesses_notes_table_and_bookmarks(seed):
    _, table, query = random_query(seed, requests=3)
    other, bookmarks = table.clone(), query.bookmarks.clone()
    expected = scan.splice(table, query)
    found = kernel.splice(other, query._replace(bookmarks=bookmarks))
    assert [each.tolist() for each in found] == [each.tolist() for each in expected]
    assert torch.equal(other, table)
    assert torch.equal(bookmarks, query.bookmarks)


def test_the_check_at_start_up_keeps_a_sound_kernel_and_drops_another():
    lookup = Lookup((4, 80), 8, 100, torch.device("cpu"))
    lookup.splice = kernel.splice
    assert lookup.check_kernel() is None
    assert lookup.splice is kernel.splice
    with swapped(kernel, LONGEST_MATCH=2):
        assert "its guesses differ" in lookup.check_kernel()
    assert lookup.splice is scan.splice


@pytest.mark.full
def test_the_kernels_compile_for_an_h100(monkeypatch):
    """In a process of its own, since the interpreter changes Triton."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    code = "from support.lookups import compile_kernels; print(compile_kernels())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1] == "2"
