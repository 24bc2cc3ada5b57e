"""How a bad value appears in a message: never at more than a line's length."""

import reprlib

LONGEST_LINE = 600  # characters, of a message


class _Brief(reprlib.Repr):
    def __init__(self, most: int) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxstring = self.maxother = most

    def repr_int(self, number: int, level: int) -> str:
        """Python refuses to write out thousands of digits."""
        return super().repr_int(number, level) if number.bit_length() < 2000 else "a huge number"


def shown(value: object, most: int = 80) -> str:
    """As `repr`, but quick and short, however large the value is."""
    text = _Brief(most).repr(value)
    return text if len(text) <= most else f"{text[: most - 3]}..."


def abridged(message: str) -> str:
    """For messages that others word, as argparse does, which may hold a whole bad value."""
    return "\n".join(
        line if len(line) <= LONGEST_LINE else f"{line[:120]} ... {line[-160:]}"
        for line in message.split("\n")
    )
