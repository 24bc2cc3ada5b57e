"""The states that stand in for a draft's taps are those that a plain server stores."""

from types import SimpleNamespace

import pytest
import torch

from specdial.runtime.requests.hidden import FinalStates
from support.upstream import imported


@pytest.mark.parametrize("before_norm", [None, torch.full((3, 4), 2.0)])
def test_a_models_own_kind_of_logits_processor(before_norm):
    stock = imported("sglang.srt.layers.logits_processor").LogitsProcessor
    modes = imported("sglang.srt.model_executor.forward_batch_info").CaptureHiddenMode

    class OwnKind(stock):
        """As Inkling 2 and ERNIE 5.5 have."""

        def __init__(self):
            torch.nn.Module.__init__(self)

    def stored(taps):
        metadata = SimpleNamespace(capture_hidden_mode=modes.FULL)
        unpruned = (torch.ones(3, 4), before_norm, taps)
        return processor._get_hidden_states_to_store(*unpruned, None, None, None, None, metadata)

    processor = OwnKind()
    states, plain = FinalStates(torch.nn.Sequential(processor)), stored(None)
    with states.watching():
        output = SimpleNamespace(hidden_states=stored([torch.zeros(3, 4)] * 3))
        states.substitute(SimpleNamespace(logits_output=output))
        assert states.substitute(SimpleNamespace(logits_output=None)).logits_output is None
    assert torch.equal(output.hidden_states, plain)
