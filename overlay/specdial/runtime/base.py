"""The roles between the switch and a method. docs/design.md follows one step through them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from specdial.control.arrears import Arrears
from specdial.control.load import Load
from specdial.control.modes import FIRST_TRUST, Lookups
from specdial.control.status import Counters
from specdial.runtime.graphs.capture import Capture
from specdial.runtime.graphs.variant import Variant

# SGLang's own objects, whose classes differ between its releases.
Scheduler = Any
ServerArgs = Any
Worker = Any
ModelRunner = Any
Group = Any  # of ranks
Batch = Any
Result = Any
Request = Any
Forward = Callable[..., Result]


class Step(NamedTuple):
    """What the switch has decided for one forward pass. It is kept on the pass's result."""

    depth: int  # 0 is off. A prefill has the full depth if it runs the draft.
    prefill: bool
    load: Load
    eager: bool = False  # whether it has to do without graphs
    catches_up: bool = False  # whether a draft model first passes over text that it missed
    declining: tuple[int, ...] = ()  # the rows of this rank's batch that accept no drafts
    cause: str = ""  # of a decode step's depth, as the ledger names it
    skipped: int = 0  # of its guesses, those that the draft leaves to lookup
    trust: int = FIRST_TRUST  # the shortest match that replaces the draft's guesses
    mode: int = 0  # its depth and skipped guesses, as the switch numbers them

    @property
    def drafted(self) -> int:
        return self.depth - self.skipped


NO_STEP = Step(0, False, Load(0, 0))  # before the first


class Upkeep(Protocol):
    """One way to keep a draft whole while speculation is off."""

    @property
    def name(self) -> str: ...

    @property
    def reason(self) -> str | None:
        """Why no cheaper way is open. It is for people, and steers nothing."""

    def owed(self, reqs: list[Request]) -> Callable[[], Arrears] | None:
        """Counts what these parked requests have missed. None if this way misses nothing."""

    def catch_up(self, batch: Batch, wholly: bool) -> int:
        """Makes up for some of that, or for all of it. Returns the number of tokens."""

    def after_speculating(self, batch: Batch) -> None:
        """For a way that misses tokens. Others may be spared the call."""

    def forget(self) -> None:
        """Called once no request and no cached text is left."""


class DepthStates(Protocol):
    """The attention backends and graphs of each depth below the full one."""

    @property
    def target(self) -> ModelRunner: ...

    @property
    def built(self) -> list[Variant]: ...

    @property
    def stock_owners(self) -> tuple[Any, ...]:
        """SGLang's objects that hold the full depth's backends."""

    def at(self, depth: int) -> AbstractContextManager[None]: ...


class Driver(Protocol):
    """Runs a step at a depth, for one method in one of SGLang's workers."""

    @property
    def upkeep(self) -> Upkeep: ...

    @property
    def depths(self) -> DepthStates: ...

    @property
    def off_step(self) -> str:
        """`choice.DECODE` or `choice.VERIFY`."""

    @property
    def edited_apart(self) -> bool:
        """Whether a batch with edited logits takes another off step than an ordinary one."""

    @property
    def unverifiable(self) -> tuple[str, ...]:
        """The features in `load.UNVERIFIABLE` that keep a batch from speculating here."""

    @property
    def declined(self) -> tuple[str, ...]:
        """The features with which a request accepts no drafts, while its neighbours do."""

    @property
    def any_parked(self) -> bool:
        """Whether the next step that speculates needs a resume. It is the same on all ranks."""

    @property
    def lookups(self) -> Lookups | None:
        """What its lookup can do, once it has started. None if it has none."""

    def start(self) -> None:
        """Called once, when the weights are loaded and the KV pool is backed."""

    def prepare(self, batch: Batch) -> None:
        """Sees the scheduler's own batch, before the scheduler readies it for the worker.

        A step that repeats the last one, in the same batch, may do without this.
        """

    def resume(self, batch: Batch) -> None:
        """Gives each parked request a proposal."""

    def forward(self, stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        """Runs in place of `stock`, which is the worker's own forward pass."""

    def accepted(self, result: Result) -> list[int]:
        """The draft tokens that a speculative step accepted for each request."""

    def check_lookup(self) -> str | None:
        """Says what was dropped, if anything."""

    def check_upkeep(self, run: Callable[[], object]) -> str | None:
        """`run` answers some requests off, and then resumes. Says what was dropped, if anything."""

    def replace_off_step(self) -> bool:
        """Gives up this form of the off step, if there is another."""

    def forget(self) -> None:
        """Called once no request and no cached text is left."""


class Sampling(Protocol):
    """Makes each step give a request the token that plain decoding would."""

    def prepare(self, reqs: list[Request]) -> None:
        """Sees a step's requests in the order of its rows, unless they are the last step's."""

    def declining(self, batch: Batch, rows: tuple[int, ...]) -> AbstractContextManager[None]:
        """In this block a verify accepts no drafts in these rows, and samples them plainly."""


@dataclass(frozen=True)
class Site:
    """What a driver is built from."""

    scheduler: Scheduler
    counters: Counters
    capture: Capture
