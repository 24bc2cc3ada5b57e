"""The fill's rows for a prefill are made on the device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specdial.runtime.upkeep.fill import prefill_rows


def test_each_row_gets_its_next_token_and_position():
    tokens, tails = torch.tensor([1, 2, 3, 4, 5]), torch.tensor([8, 9])
    rows = prefill_rows(tokens, tails, torch.tensor([3, 12]), [3, 2])
    assert [each.tolist() for each in rows] == [[2, 3, 8, 5, 9], [0, 1, 2, 10, 11], [2, 4]]


def test_only_the_lengths_are_copied_from_the_host():
    copied = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and args[0].is_cpu:
                copied.append(args[0].numel())
            return function(*args, **(kwargs or {}))

    tokens, pair = (torch.empty(size, dtype=torch.long, device="meta") for size in (3000, 2))
    with Copies():
        prefill_rows(tokens, pair, pair, [1000, 2000])
    assert copied == [2]
