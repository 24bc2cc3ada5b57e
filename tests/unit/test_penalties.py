"""The table of answers behind penalties, where a server's tests cannot time its cases."""

from types import SimpleNamespace

import torch

from specdial.runtime.requests.penalties import Penalties, Rules


class Request:
    def __init__(self):
        self.origin_input_ids, self.output_ids = [2, 3, 4, 6], []
        self.sampling_params = SimpleNamespace(
            frequency_penalty=1, presence_penalty=0, repetition_penalty=1, min_new_tokens=0
        )

    def finished(self):
        return False


def test_a_chunked_prefill_after_a_retraction_changes_no_count():
    penalties = Penalties(Rules(lambda _: (), repetition=True, late=True), "cpu", most_pending=4)
    penalties.prepare([Request()])

    def penalised(token, position):
        logits = torch.zeros(1, 1, 9)
        penalties.apply(logits, torch.tensor([[token]]), torch.tensor([position]))
        return logits[0, 0].nonzero().flatten().tolist()

    assert [penalised(6, 3), penalised(7, 4), penalised(8, 5)] == [[], [6], [6, 7]]
    assert [penalised(3, 1), penalised(8, 5)] == [[], [6, 7]]
