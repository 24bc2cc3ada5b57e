"""What lookup would have accepted while speculation was off, worked out from the answers.

The host has every text, so this takes no trial step and no work on the device.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from specdial.control.lookup_yields import LENGTHS, LookupTally

REQUESTS = 8  # that are read for one plan
WINDOW = 8  # the tokens at the end of each answer that are guessed again
MOST_TOKENS = 32_768  # No more texts are read once so many tokens have been.

Text = tuple[Sequence[int], Sequence[int]]  # a prompt and its answer so far


def replay(texts: Iterable[Text], tally: LookupTally, trust: int, span: int) -> None:
    """Counts verifies by lookup alone over the end of each answer, looking `span` tokens back."""
    read = 0
    for prompt, answer in texts:
        text = _searchable(prompt[-span:], answer[-span:])[-span:]
        end = len(text) - min(WINDOW, len(answer) - 1)  # A prefill makes the first token.
        while end < len(text):
            matched, source = _longest_match(text, end)
            right = _run(text, source, end) if matched else 0
            depth = len(text) - end - 1
            accepted = min(right, depth)
            tally.add(depth, 0, trust, [(matched, right > 0, False)], [accepted])
            end += 1 + accepted
        if (read := read + len(text)) >= MOST_TOKENS:
            return


def _searchable(prompt: Sequence[int], answer: Sequence[int]) -> str:
    """A character for each token. The few that share one hardly change an estimate."""
    codes = np.concatenate([prompt, answer], dtype=np.uint16, casting="unsafe") & 0x7FFF
    return codes.tobytes().decode("utf-16-le")


def _longest_match(text: str, end: int) -> tuple[int, int]:
    """Of the text before `end`: the match's length, and where it goes on. It takes one scan."""
    matched, source = 0, end - 1
    for length in LENGTHS:
        if length >= end or (found := text.rfind(text[end - length : end], 0, source)) < 0:
            break
        matched, source = length, found + length
    return matched, source


def _run(text: str, source: int, end: int) -> int:
    count = 0
    while end + count < len(text) and text[source + count] == text[end + count]:
        count += 1
    return count
