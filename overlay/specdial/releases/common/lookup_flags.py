"""Whether a launch looks up guesses in its requests' own text, and how many it may verify."""

import re
from typing import Any

from specdial.catalog import features, methods
from specdial.catalog.supported import releases_with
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


def is_implied(args: Any) -> bool:
    """Whether our flags ask for lookup alone, before anything is resolved."""
    draft = getattr(args, "speculative_draft_model_path", None)
    return args.speculative_algorithm is None and draft is None and asked(args) != OFF


def require_feature(args: Any) -> None:
    if asked(args) == ON and (why := features.why_not(features.LOOKUP)):
        raise SpecdialError(
            f"{flag(LOOKUP)} on and vLLM's method suffix need lookup, but {why}. Remove that, or "
            f"use an unedited SGLang {releases_with(features.LOOKUP)}."
        )


def cannot_run_alone(reason: str, way_out: str = "") -> SpecdialError:
    remove = f"{way_out}, or remove" if way_out else "Remove"
    return SpecdialError(
        f"With no draft, specdial guesses by lookup, but {reason}. {remove} {flag(THRESHOLD)}."
    )


def explain(server_args: Any, error: BaseException) -> None:
    """SGLang's refusal speaks of a method that the operator never asked for."""
    is_ours = isinstance(error, SpecdialError)
    if is_ours or ("specdial", ALONE) not in server_args._resolved_overrides:
        return
    if re.search("speculat|ngram", str(error), re.IGNORECASE):
        said = f'which refuses this launch: "{str(error).strip()}"'
        raise cannot_run_alone(f"that runs in SGLang's speculation for NGRAM, {said}") from None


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
