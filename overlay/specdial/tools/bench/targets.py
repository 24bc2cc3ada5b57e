"""A variant that is ready for requests, and the running server of `--url`."""

import contextlib
import json
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from specdial.control.settings import LIVE_FIELDS, Settings, flag
from specdial.control.spelling import BENCHED
from specdial.errors import SpecdialError
from specdial.operating import addresses
from specdial.operating.client import Client, RequestError, cause
from specdial.tools.bench import variants
from specdial.tools.bench.records import Memory, Own, VariantFacts
from specdial.tools.bench.traffic import now
from specdial.tools.bench.variants import Setting

COUNTERS = ("speculative_steps", "plain_steps", "switches")
LOOKUP_COUNTERS = ("accepted_tokens", "lookup_accepted_tokens")
ONE_SERVER = "Name one SGLang server, and not a router"


@dataclass
class Target:
    name: str
    client: Client
    admin: Client  # the same server, with the key for its admin routes
    info: dict[str, Any]  # from /server_info
    setting: Setting | None = None
    largest: float = float("inf")  # load at which it is still what its name says
    memory: Memory = field(default_factory=lambda: Memory())
    clock: Callable[[], float] = now

    def __post_init__(self) -> None:
        self.state = self.info["internal_states"][0]
        self.ranks = len(self.info["internal_states"])

    @property
    def capacity(self) -> float:
        """The most requests that it runs at once."""
        return self.ranks * float(self.state.get("effective_max_running_requests_per_dp", "inf"))

    def counters(self) -> dict[str, int]:
        status = self.client.status() if "specdial" in self.state else {}
        names = (*COUNTERS, *(LOOKUP_COUNTERS if status.get("lookup") else ()))
        return {name: status[name] for name in names if name in status}

    def facts(self) -> VariantFacts:
        status = self.state.get("specdial", {})
        return {
            "sglang": self.info.get("version"),
            "device": self.info.get("device"),
            "ranks": self.ranks,
            "overlap": not self.info.get("disable_overlap_schedule"),
            "worker": status.get("worker"),
            "algorithm": status.get("method") or self.info.get("speculative_algorithm"),
            "num_steps": self.info.get("speculative_num_steps"),
            "eagle_topk": self.info.get("speculative_eagle_topk"),
            "num_draft_tokens": self.info.get("speculative_num_draft_tokens"),
            **self.memory,
        }


def _connect(url: str, key: str | None) -> tuple[Client, dict[str, Any]]:
    base = addresses.base_url(url)
    if base is None:
        raise SpecdialError("--url must look like http://127.0.0.1:30000.")
    try:
        info = Client(base, key, timeout=30).call("/server_info")
    except RequestError as error:
        fix = "Give its key with --api-key" if error.status == 401 else ONE_SERVER
        raise SpecdialError(f"{base} answered {error.status}. {fix}.") from None
    except (OSError, ValueError) as error:
        raise SpecdialError(f"Cannot reach {base}: {cause(error)}. Is the server up?") from None
    states = info.get("internal_states") if isinstance(info, dict) else None
    if not states or "specdial" not in states[0]:
        raise SpecdialError(
            f"{base} runs without specdial. Start it with --speculative-disable-batch-threshold."
        )
    return Client(base, key), info


def _forced(settings: Settings, info: dict[str, Any]) -> Setting:
    """Marked, so that the server leaves these steps out of its time saved."""
    mark = {BENCHED: 1} if BENCHED in info["internal_states"][0] else {}
    return {**variants.live(settings), **mark}


def _largest_on(admin: Client, info: dict[str, Any], loads: list[int]) -> int:
    """The server refuses a threshold that its speculative graphs do not reach."""
    # Set arrivals may pile up beyond the largest load, so this goes as far as `specdial set on`.
    reach = info["internal_states"][0]["specdial"].get("on_threshold", 0)
    for load in sorted({*loads, reach}, reverse=True):
        with contextlib.suppress(RequestError):
            admin.set(**_forced(Settings(load), info))
            return load
    return 0


def _as_own(settings: Settings) -> Own:
    variant = "auto" if settings.auto else "threshold" if settings.reach else "off"
    values = variants.live(settings)
    flags = " ".join(f"{flag(name)} {value}" for name, value in values.items() if value is not None)
    return {"variant": variant, "flags": flags, "threshold": settings.threshold}


def _chosen(names: list[str] | None, own: Own) -> list[str]:
    if own["variant"] == "threshold":
        return names or list(variants.LIVE)
    if "threshold" in (names or []):
        raise SpecdialError(
            "With --url, threshold is the server's own threshold or schedule, and this one is "
            f"{own['variant']}. Leave it out of --variants, or give it one with specdial set."
        )
    return names or [name for name in variants.LIVE if name != "threshold"]


@contextlib.contextmanager
def running(
    url: str, keys: tuple[str | None, str | None], names: list[str] | None, loads: list[int]
) -> Iterator[tuple[list[Target], Own]]:
    """Puts the server's setting back on the way out. `keys` are for requests, and for admin."""
    client, info = _connect(url, keys[0] or keys[1])
    admin = Client(client.url, keys[1] or keys[0])
    before = {name: info["internal_states"][0][name] for name in LIVE_FIELDS}
    setting = Settings.parse(before)
    own = _as_own(setting)
    names = _chosen(names, own)
    try:
        admin.set(**before)
    except RequestError as error:
        if error.status == 404:
            raise SpecdialError(f"{client.url} has no route for a change. {ONE_SERVER}.") from None
        raise SpecdialError(
            f"The server takes no live change ({error.status}). Give --admin-api-key, the one that "
            "it was started with."
        ) from None
    try:
        on = _largest_on(admin, info, loads)
        settings = {"auto": Settings(auto=True), "on": Settings(on), "threshold": setting}
        targets = [
            Target(name, client, admin, info, _forced(settings.get(name, Settings(0)), info))
            for name in names
        ]
        for target in targets:
            if target.name == "on":
                target.largest = on * target.ranks
        yield targets, own
    finally:
        try:
            admin.set(**before)
        except (OSError, RequestError):
            body = shlex.quote(json.dumps({"server_args": before}))
            print(
                f"specdial: the setting could not be put back. POST {body} to /set_internal_state.",
                file=sys.stderr,
            )
