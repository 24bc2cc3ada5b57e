"""What an adapter must provide, and where each release finds it.

Each part is imported on first use, since it imports more of SGLang than the others need.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from specdial.catalog.supported import RELEASES

if TYPE_CHECKING:
    from specdial.control.status import Counters
    from specdial.releases.common.budget import GraphBudget
    from specdial.releases.common.preview import Preview
    from specdial.releases.common.rehearsal import BaseRehearsal
    from specdial.runtime.base import Driver, Group, Sampling, Scheduler, ServerArgs
    from specdial.runtime.load import SharedLoad


class Launch(Protocol):
    """Checks and completes a server's arguments."""

    def translate(self, server_args: ServerArgs, /) -> None:
        """Turns --speculative-config into SGLang's own arguments."""

    def from_modelscope(self, name: str, revision: str | None, download_dir: str | None) -> str:
        """The folder into which SGLang downloads a model of that name."""

    def configure(self, server_args: ServerArgs, /) -> None:
        """Runs before SGLang resolves the arguments of speculation."""

    def review(self, server_args: ServerArgs, /) -> None:
        """Runs once SGLang has resolved them all."""

    def with_target(self, server_args: ServerArgs, /) -> tuple[Any, Any]:
        """The arguments as far as they are resolved, and the target's ModelConfig."""

    def preview(self, flags: list[str], /) -> Preview:
        """Resolves a command line as a launch would."""

    def describe(self, server_args: ServerArgs, /) -> Preview: ...


class Wiring(Protocol):
    """One scheduler's hooks that differ by release. It is made before the workers exist."""

    @property
    def spec(self) -> Any:
        """Has the resolved arguments of speculation as attributes."""

    @property
    def group(self) -> Group:
        """The target's tensor-parallel group."""

    @property
    def speaks_for_its_requests(self) -> bool:
        """True on one of the ranks that serve the same requests."""

    @property
    def dp_rank(self) -> int: ...

    @property
    def has_dp_attention(self) -> bool: ...

    def driver(self) -> Driver:
        """Called once, when the workers exist."""

    def sampling(self, chain: bool, width: int) -> Sampling: ...

    def share(self, load: SharedLoad) -> None:
        """Hooks it into the counts that DP attention gathers before every step."""

    def answer_update(self, refusal: str | None) -> Any:
        """The reply to a live change, which has been made unless it was refused."""


def _is_first(release: str) -> bool:
    return RELEASES[release].adapter == "sglang_0_5_9"


def launch(release: str) -> Launch:
    if _is_first(release):
        from specdial.releases.sglang_0_5_9 import launch as first

        return first
    from specdial.releases.sglang_0_5_23 import launch as second

    return second


def wiring(release: str) -> Callable[[Scheduler, GraphBudget, Counters], Wiring]:
    if _is_first(release):
        from specdial.releases.sglang_0_5_9 import wiring as first

        return first.Wiring
    from specdial.releases.sglang_0_5_23 import wiring as second

    return second.Wiring


def rehearsal(release: str) -> type[BaseRehearsal]:
    if _is_first(release):
        from specdial.releases.sglang_0_5_9 import rehearsal as first

        return first.Rehearsal
    from specdial.releases.sglang_0_5_23 import rehearsal as second

    return second.Rehearsal


def cpu_installer(release: str) -> Callable[[], None]:
    if _is_first(release):
        from specdial.releases.sglang_0_5_9 import cpu as first

        return first.install
    from specdial.releases.sglang_0_5_23 import cpu as second

    return second.install
