"""Returns the hidden states that plain decoding would.

Under EAGLE-3 SGLang hands a request the three tapped layers in place of the last hidden state. The
last one is taken from the logits processor's input, which a graph's replay never shows, so batches
that ask for it run off and eagerly.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor


class FinalStates:
    def __init__(self, model: Any) -> None:
        modules = model.modules()
        self.processors = [each for each in modules if type(each).__name__ == "LogitsProcessor"]
        self.latest: Tensor | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for processor in self.processors:
                hooks.enter_context(processor.register_forward_pre_hook(self._note))
            yield
        self.latest = None

    def _note(self, _: Any, args: tuple[Any, ...]) -> None:
        self.latest = args[1]

    def substitute(self, result: Any) -> Any:
        """Called after the draft has had the taps."""
        output = result.logits_output
        if self.latest is not None:
            taps = output.hidden_states  # later releases keep none for a draft model
            output.hidden_states = self.latest if taps is None else self.latest[: len(taps)]
        return result
