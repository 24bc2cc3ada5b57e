"""Whether a launch looks up guesses in its requests' own text, and how many it may verify."""

from typing import Any

from specdial.catalog import methods
from specdial.control.settings import LOOKUP, THRESHOLD, flag
from specdial.errors import SpecdialError
from specdial.quoting import shown

ON, OFF = "on", "off"
# YAML reads on and off as true and false.
SPELLINGS = {ON: ON, "true": ON, OFF: OFF, "false": OFF}
# Lookup alone runs in SGLang's worker for n-gram, on chains.
ALONE = {"speculative_algorithm": "NGRAM", "speculative_ngram_max_bfs_breadth": 1, LOOKUP: ON}


def asked(args: Any) -> str | None:
    """ON, OFF, or None if the flag is not given."""
    value = getattr(args, LOOKUP, None)
    if value is None:
        return None
    if (spelling := str(value).strip().lower()) not in SPELLINGS:
        raise SpecdialError(f"{flag(LOOKUP)} must be on or off, not {shown(value)}.")
    return SPELLINGS[spelling]


def is_alone(args: Any) -> bool:
    """Whether lookup makes all the guesses."""
    return asked(args) == ON and str(args.speculative_algorithm).upper() == "NGRAM"


def resolved(args: Any, auto: bool, obstacle: str | None) -> str:
    """Once SGLang has resolved the method. `obstacle` is one that only the adapter knows."""
    method = methods.named(args.speculative_algorithm)
    if not method.takes_lookup:
        obstacle = f"{method.label} cannot take guesses from lookup"
    elif not method.drafts_a_chain(args):
        obstacle = f"lookup needs a chain of guesses ({method.chain_flag})"
    if asked(args) == ON and obstacle:
        raise SpecdialError(f"{flag(LOOKUP)} cannot be on: {obstacle}. Change that, or remove it.")
    by_default = auto and not obstacle and method.upkeep != methods.TRIE
    return asked(args) or (ON if by_default else OFF)


def needs_a_setting() -> SpecdialError:
    return SpecdialError(f"{flag(LOOKUP)} on needs {flag(THRESHOLD)} auto. Add that, or remove it.")
