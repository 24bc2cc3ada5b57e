"""Triton's interpreter, as servers use it. That changes Triton for good, so it gets a process."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from specdial.errors import ContractError
from support import interpreted

pytestmark = [pytest.mark.once, pytest.mark.slow]


@pytest.fixture(scope="module")
def apart():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):  # as when a server imports Triton
            pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_that_was_made_for_the_compiler_runs(apart, dtype):
    assert apart(interpreted.square, 5, 6, 5, dtype) == [0, 0.25, 1, 2.25, 4, 0]


@pytest.mark.parametrize(("verb", "inputs", "outputs"), [("reads", 5, 8), ("writes", 8, 5)])
def test_a_kernel_stays_within_its_tensors(apart, verb, inputs, outputs):
    with pytest.raises(ContractError, match=rf"^memory in bounds: a kernel {verb} .* in _square"):
        apart(interpreted.square, inputs, outputs, 6)


def test_a_replay_reads_the_device_again_but_keeps_its_grid(apart):
    assert apart(interpreted.replay_with_more, 2) == [0, 1, 4, 9, 16, 25, 36, 0]
    assert apart(interpreted.replay_with_more, 1) == [0, 1, 4, 9, 0, 0, 0, 0]
