"""Returns the hidden states that plain decoding would.

Under EAGLE-3 SGLang hands a request the three tapped layers in place of the last hidden state. The
last one is taken from inside the logits processor, which a graph's replay never runs, so batches
that ask for it run off and eagerly.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from specdial.wrapping import swapped


class FinalStates:
    def __init__(self, model: Any) -> None:
        modules = model.modules()
        self.processors = [each for each in modules if hasattr(each, "_get_hidden_states_to_store")]
        self.latest: Tensor | None = None
        self.keeps_every_row = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for processor in self.processors:
                note = functools.partial(self._note, processor._get_hidden_states_to_store)
                hooks.enter_context(swapped(processor, _get_hidden_states_to_store=note))
            yield
        self.latest = None

    def _note(self, stock: Any, states: Tensor, before_norm: Tensor | None, *more: Any) -> Any:
        """Where a model gives its states before the last norm too, a plain server returns those."""
        self.latest = states if before_norm is None else before_norm
        self.keeps_every_row = more[-1].capture_hidden_mode.is_full()
        return stock(states, before_norm, *more)

    def substitute(self, result: Any) -> Any:
        """Called after the draft has had the taps. The result then has a row for each token."""
        output = result.logits_output  # an idle DP rank may have none
        if self.latest is not None and output is not None:
            taps = output.hidden_states  # SGLang has cut the padding of DP attention from these
            cut = self.keeps_every_row and taps is not None
            output.hidden_states = self.latest[: len(taps)] if cut else self.latest
        return result
