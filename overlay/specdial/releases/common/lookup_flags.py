"""Whether a launch looks up guesses in its requests' own text, and how many it may verify."""

from typing import Any

from specdial.catalog import methods
from specdial.control.settings import LOOKUP, THRESHOLD, flag
from specdial.errors import SpecdialError
from specdial.quoting import shown

ON, OFF = "on", "off"
TOO_EARLY = "it needs SGLang 1.0.1"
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


def why_off(args: Any, wish: str | None, auto: bool, obstacle: str | None) -> str | None:
    """None if lookup is on. SGLang has resolved the method, and `obstacle` is the adapter's."""
    method = methods.named(args.speculative_algorithm)
    if not method.takes_lookup:
        obstacle = f"{method.label} cannot take guesses from lookup"
    elif not method.drafts_a_chain(args):
        obstacle = f"lookup needs a chain of guesses ({method.chain_flag})"
    if wish == ON and obstacle:
        raise SpecdialError(f"{flag(LOOKUP)} cannot be on: {obstacle}. Change that, or remove it.")
    if wish:
        return None if wish == ON else f"{flag(LOOKUP)} is off"
    if obstacle or (auto and method.upkeep != methods.TRIE):
        return obstacle
    usual = "n-gram has its own store" if auto else "only auto turns it on unasked"
    return f"{usual}. Add {flag(LOOKUP)} on to have it"


def needs_a_setting() -> SpecdialError:
    return SpecdialError(f"{flag(LOOKUP)} on needs {flag(THRESHOLD)} auto. Add that, or remove it.")
