"""Before a server takes traffic, it compares off steps and each depth with the full depth.

A wrong stride or a stale buffer corrupts text without an error, and only on some hardware. The
full depth is SGLang's own path, so its logits are taken as right.
"""

import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from specdial.control.modes import depth_of, describe
from specdial.errors import SpecdialError
from specdial.runtime.selfcheck.script import Script, Text, ordinary_tokens
from specdial.runtime.upkeep.choice import VARIABLE
from specdial.runtime.upkeep.fill import TOLERANCE

logger = logging.getLogger("specdial")

SKIP = "--speculative-skip-self-check"
PASSED, PARTIAL, SKIPPED = "passed", "partial", "skipped"
# Unequal, so that one request's rows cannot pass for another's. Short, so that a single wrong key
# or position moves the logits far.
PROMPT_LENGTHS = (5, 2, 7, 3)
STEPS = 5  # of a path
MARGIN = 4  # how many times the largest noise a path may differ by
CEILING = 0.25  # no noise excuses more. Unrelated logits differ by about 1.41.
# A near tie between two experts can make one row an outlier. A fault shows on every text.
ROUNDS = 3
AFTER_ACCEPTING = "the step after an accepted draft, since none was accepted"


class Outcome(NamedTuple):
    logits: dict[Text, Tensor]  # the target's, by the text that they follow
    texts: list[Text]  # each prompt with its answer
    after_accepting: set[Text]  # where a step ended that accepted a draft


class Rehearsal(Protocol):
    def run(
        self,
        prompts: Sequence[Text],
        prefill: int,
        steps: Sequence[int],
        edited: bool = False,
        script: Script | None = None,
    ) -> Outcome:
        """Answers greedily, at these depths. `edited` requests have their logits edited."""


class Path(NamedTuple):
    """One way to run a step."""

    depth: int
    requests: int  # the most that its graphs hold
    edited: bool = False

    def steps(self, full: int) -> tuple[int, ...]:
        """Each is followed by one that shows what it left behind.

        Off is proved first, so a depth is to blame if off goes wrong after it.
        """
        own = self.depth
        return (own, full, own, own, 0) if own else (0, 0, full, 0, 0)


def accepts(steps: Sequence[int], full: int, requests: int) -> list[list[int]]:
    """How many drafts are right, by step and request. Each request has one step that takes all, and
    the first request's is the full one."""
    depths = list(map(depth_of, steps))
    counts, start = (max(depths), 0, 1, 1), steps.index(full)
    return [
        [min(depth, counts[(step - start + row) % len(counts)]) for row in range(requests)]
        for step, depth in enumerate(depths)
    ]


def decoded_tokens(deepest: int) -> int:
    """The most that a path's steps give a request: one each, and the drafts of `accepts`."""
    return STEPS + deepest + 2


def difference(expected: Tensor, found: Tensor) -> float:
    """As a share of the logits' spread, since adding a constant changes no probability."""
    usable = expected.isfinite()  # some models bar tokens with minus infinity
    expected, found = expected[usable], found[usable]
    error = (found - found.mean()) - (expected - expected.mean())
    if not error.any():
        return 0.0
    share = float(error.norm() / (expected - expected.mean()).norm())
    return math.inf if math.isnan(share) else share


def largest_difference(reference: Outcome, other: Outcome) -> float:
    """After a near tie two answers part, and only the text before it can be compared."""
    shared = reference.logits.keys() & other.logits.keys()
    differences = (difference(reference.logits[text], other.logits[text]) for text in shared)
    return max(differences, default=0.0)


class CannotCheck(Exception):
    """The full depth itself did not run, or is too noisy to compare with."""


class SelfCheck:
    """Compares paths with the full depth on prompts of some lengths, which have their own noise."""

    def __init__(
        self,
        rehearsal: Rehearsal,
        full_depth: int,
        lengths: Sequence[int],
        config: Any,
        group: Any,
        deepest: int = 0,
    ) -> None:
        """`config` is the target's ModelConfig, and `group` has every rank of this replica.

        Lookup may verify more guesses than the full depth, up to the `deepest`.
        """
        self.tokens = decoded_tokens(max(full_depth, deepest))
        self.rehearsal, self.full_depth, self.lengths = rehearsal, full_depth, lengths
        self.vocabulary, self.group = config.vocab_size, group
        self.rounding = TOLERANCE[config.dtype]
        self.references: dict[int, Outcome] = {}  # by round
        self.noises: dict[int, Iterator[float]] = {}  # by round, those not measured yet
        self.noise = 0.0  # the largest so far
        self.lacks_accepting = False  # whether a path passed with no accepted draft

    def fault(self, path: Path) -> str | None:
        """Why this path is not sound, or None. Every rank gets the same answer."""
        # A draft model that missed a prefill may need more steps to catch up than a path has.
        for prefill in (path.depth, self.full_depth):
            fault, accepted = self._compare(path, prefill)
            if fault or accepted:
                return fault
        self.lacks_accepting = True
        return None

    def _compare(self, path: Path, prefill: int) -> tuple[str | None, bool]:
        """The fault, and whether a step after an accepted draft was compared."""
        least, accepted = math.inf, False
        for turn in range(ROUNDS):
            reference, steps = self._reference(turn), path.steps(self.full_depth)
            prompts = self._prompts(turn)[: path.requests]
            script = self._script(reference.texts[: path.requests], steps)
            outcome = self._attempt(prompts, prefill, steps, path.edited, script)
            if isinstance(outcome, str):
                return f"it fails with {outcome}", False
            found = max(self._gather(largest_difference(reference, outcome)))
            if found < least:
                compared = outcome.after_accepting & outcome.logits.keys() & reference.logits.keys()
                least, accepted = found, all(self._gather(bool(compared)))
            if self._is_noise(least, turn) and least <= CEILING:
                return None, accepted
        if least <= self._tolerance:
            raise CannotCheck(
                f"the full depth's own logits vary by {self.noise:.1%}, which would hide a fault"
            )
        return (
            f"its logits differ from the full depth's by {least:.1%}, "
            f"where noise explains {self._tolerance:.1%}"
        ), accepted

    def unused_prompts(self) -> list[Text]:
        return self._prompts(ROUNDS)

    def _prompts(self, turn: int) -> list[Text]:
        chooser, tokens = random.Random(turn), ordinary_tokens(self.vocabulary)
        return [tuple(chooser.choices(tokens, k=length)) for length in self.lengths]

    def _script(self, texts: Sequence[Text], steps: Sequence[int]) -> Script:
        return Script(texts, accepts(steps, self.full_depth, len(texts)))

    def _reference(self, turn: int) -> Outcome:
        """It gets no right drafts, so that it covers any path's text and is no longer."""
        if turn not in self.references:
            steps = [self.full_depth] * self.tokens
            self.references[turn] = self._sound_run(self._prompts(turn), self._prompts(turn), steps)
        return self.references[turn]

    @property
    def _tolerance(self) -> float:
        return max(self.rounding, MARGIN * self.noise)

    def _is_noise(self, found: float, turn: int) -> bool:
        """Measures only as much of the noise as it takes to explain this difference."""
        noises = self.noises.setdefault(turn, self._measure_noise(turn))
        while found > self._tolerance and (noise := next(noises, None)) is not None:
            self.noise = max(self.noise, *self._gather(noise))
        return found <= self._tolerance

    def _measure_noise(self, turn: int) -> Iterator[float]:
        """Prefills of the reference's text are sound too, and take other kernels and shapes."""
        reference = self._reference(turn)
        pairs = list(zip(self.lengths, reference.texts, strict=True))
        for extra in range(1, self.tokens + 1):
            starts = [text[: length + extra] for length, text in pairs]
            yield largest_difference(reference, self._sound_run(starts, starts, ()))
        # No path is to blame for what the full depth's own accepted drafts do.
        steps = [self.full_depth] * (STEPS - 1)
        accepting = self._sound_run(self._prompts(turn), reference.texts, steps)
        yield largest_difference(reference, accepting)

    def _sound_run(
        self, prompts: Sequence[Text], texts: Sequence[Text], steps: Sequence[int]
    ) -> Outcome:
        script = self._script(texts, steps) if steps else None
        outcome = self._attempt(prompts, self.full_depth, steps, False, script)
        if isinstance(outcome, str):
            raise CannotCheck(f"its requests fail at the full depth with {outcome}")
        if any(self._gather(any(row.isnan().any() for row in outcome.logits.values()))):
            raise CannotCheck("the model's logits are not numbers")
        return outcome

    def _attempt(
        self,
        prompts: Sequence[Text],
        prefill: int,
        steps: Sequence[int],
        edited: bool,
        script: Script | None,
    ) -> Outcome | str:
        """The outcome, or the first error of any rank."""
        failure = None
        try:
            outcome = self.rehearsal.run(prompts, prefill, steps, edited, script)
        except Exception as error:
            logger.warning("specdial: a step of the self-check failed.", exc_info=True)
            failure = f"{type(error).__name__}: {error}".splitlines()[0]
        return next(filter(None, self._gather(failure)), None) or outcome

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self.group.world_size
        if self.group.world_size > 1:
            torch.distributed.all_gather_object(values, value, group=self.group.cpu_group)
        return values


class Proof:
    """Takes each path through the short prompts and the long one, and drops what is not sound."""

    def __init__(self, short: SelfCheck, long: SelfCheck | None = None) -> None:
        self.short, self.long = short, long
        self.dropped: list[str] = []  # what, and why
        self.unchecked: list[str] = []  # the same
        self.proved_long: set[int] = set()  # the depths whose verify has passed the long prompt

    def run(
        self,
        reaches: Mapping[int, int],
        edited_apart: bool,
        replace_off_step: Callable[[], bool],
        drop_depth: Callable[[int], None],
    ) -> None:
        """`reaches` has the largest graph of each mode but the full depth. `edited_apart` says
        that a batch with edited logits takes an off step of its own."""

        def off_fault() -> str | None:
            fault = self._fault(Path(0, reaches[0]))
            if edited_apart and not fault:
                fault = self._fault(Path(0, reaches[0], edited=True))
            return fault

        fault = off_fault()
        if fault and replace_off_step():
            self.dropped.append(
                f"dropped the decode step for a one-node verify: {fault}, so SGLang's slower "
                "verify pass runs on one token while speculation is off"
            )
            fault = off_fault()
        if fault:
            raise SpecdialError(
                f"specdial's self-check found no sound way to turn speculation off: {fault}. Try "
                f"{VARIABLE}=verify or another --attention-backend, or remove specdial's flags. "
                f"{SKIP} starts all the same, and may give wrong text."
            )
        for depth in sorted(reaches.keys() - {0}):
            try:
                fault = self._fault(Path(depth, reaches[depth]))
            except CannotCheck as reason:
                self.unchecked.append(f"depth {describe(depth)}, since {reason}")
                continue
            if fault:
                drop_depth(depth)
                self.dropped.append(f"dropped depth {describe(depth)}: {fault}")
        if self.short.lacks_accepting or (self.long and self.long.lacks_accepting):
            self.unchecked.append(AFTER_ACCEPTING)

    def _fault(self, path: Path) -> str | None:
        fault = self.short.fault(path)
        # Modes of one depth share its verify, and only that reads the target's cache.
        if fault or self.long is None or depth_of(path.depth) in self.proved_long:
            return fault
        prompt = f"a prompt of {self.long.lengths[0]} tokens"
        try:
            fault = self.long.fault(path)
            if fault and torch.OutOfMemoryError.__name__ in fault:  # the prompt's size is to blame
                raise CannotCheck("it runs out of memory")
        except CannotCheck as reason:
            self.unchecked.append(f"{prompt}, since {reason}")
            self.long = None
            return None
        if path.depth and not fault:
            self.proved_long.add(depth_of(path.depth))
        return fault and f"{fault}, after {prompt}"
