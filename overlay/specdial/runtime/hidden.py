"""Returns the hidden states that plain decoding would.

Under EAGLE-3 SGLang hands a request the three tapped layers in place of the last hidden state. The
last one is taken from the logits processor's input, which a graph's replay never shows, so batches
that ask for it run off and eagerly.
"""

from typing import Any

from torch import Tensor


class FinalStates:
    def __init__(self, model: Any) -> None:
        self.wanted = False
        self.latest: Tensor | None = None
        for module in model.modules():
            if type(module).__name__ == "LogitsProcessor":
                module.register_forward_pre_hook(self._note)

    def _note(self, _: Any, args: tuple[Any, ...]) -> None:
        if self.wanted:
            self.latest = args[1]

    def substitute(self, result: Any) -> None:
        """Called after the draft has had the taps."""
        output, self.wanted = result.logits_output, False
        if self.latest is not None and output.hidden_states is not None:
            output.hidden_states = self.latest[: len(output.hidden_states)]
        self.latest = None
