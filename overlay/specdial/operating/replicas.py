"""Asks several servers at once, so that one that is down or refuses holds up no other."""

import argparse
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from specdial.errors import SpecdialError
from specdial.numbers import number_or_nan
from specdial.operating import addresses, routers, values
from specdial.operating.client import Client, RequestError, cause
from specdial.operating.values import Status, Wanted

AT_ONCE = 64  # servers
LINE = 300  # characters of a server's own text
LONGEST_WAIT = 86400  # seconds
FORMAT = 1  # of --json
NOT_SGLANG = "It does not answer as an SGLang server does. Name a server or its router."


class Answer(NamedTuple):
    url: str
    ranks: list[Status]  # empty if it failed, or is a router's prefill server without specdial
    error: str | None = None
    before: str | None = None  # the setting that a change replaced
    prefill: bool = False
    router: str | None = None  # that listed it


def one_line(text: object) -> str:
    """A server's text must not steer the terminal."""
    plain = "".join(char if char.isprintable() else " " for char in str(text)[: LINE + 1])
    return plain if len(plain) <= LINE else plain[:LINE] + "..."


def seconds_argument(text: str) -> float:
    seconds = number_or_nan(text)
    if not 0 < seconds <= LONGEST_WAIT:
        raise argparse.ArgumentTypeError(
            f"expected seconds, above 0 and up to {LONGEST_WAIT}, not {text!r:.40}"
        )
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("urls", nargs="+", metavar="URL", help="a server or router, such as http://127.0.0.1:30000")
    add("--api-key", help="the servers' key; or set SPECDIAL_API_KEY")
    add("--admin-api-key", help="the servers' admin key; or set SPECDIAL_ADMIN_API_KEY")
    add("--router-key", help="a router's key, if it is not --api-key; or set SPECDIAL_ROUTER_KEY")
    add("--timeout", type=seconds_argument, default=10, help="seconds for a reply (default 10)")
    add("--json", action="store_true", help="print one line of JSON")


def _base(url: str, position: int) -> str:
    if base := addresses.base_url(url):
        return base
    raise SpecdialError(
        f"URL {position} must look like http://127.0.0.1:30000. Put a space between two "
        "servers, and give a key with --api-key."
    )


def _detail(body: str) -> str:
    """SGLang's releases put the reason in different fields."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):
        return body
    match content:
        case {"message": str(text)} | {"detail": str(text)} | {"error": {"message": str(text)}}:
            return text
    return body


class Replica:
    def __init__(
        self, url: str, key: str | None, admin_key: str | None, timeout: float, router: str | None
    ) -> None:
        """Either key stands in for the other, since a server may have only one.

        An address that a router gave gets the admin key only with a change.
        """
        self.url = url
        self.router = router
        self.reader = Client(url, key if router else key or admin_key, timeout)
        self.admin = Client(url, admin_key or key, timeout)

    def status(self) -> Answer:
        with _explained(self.reader):
            info = self.reader.call("/server_info")
        match info:
            case {"internal_states": [dict(), *_] as states} if all(
                isinstance(state, dict) for state in states
            ):
                prefill = info.get("disaggregation_mode") == "prefill"
                # It never decodes, so a fleet has no need to start it with our flags.
                excused = self.router and prefill and "specdial" not in states[0]
                ranks = [] if excused else values.statuses(states)
                return Answer(self.url, ranks, prefill=prefill, router=self.router)
        raise SpecdialError(NOT_SGLANG)

    def change(self, wanted: Wanted) -> Answer:
        first = self.status()
        if not first.ranks:
            return first
        settings = values.resolved(wanted, first.ranks)
        with _explained(self.admin, writes=True):
            self.admin.set(**values.changes(settings))
        deadline = time.monotonic() + min(values.CONFIRM_SECONDS, self.reader.timeout)
        while True:
            try:
                ranks = self.status().ranks
            except SpecdialError as error:
                raise SpecdialError(f"It took the change, but did not confirm. {error}") from None
            fault = values.unconfirmed(ranks, settings)
            if fault is None:
                return first._replace(ranks=ranks, before=values.describe(first.ranks[0]))
            if time.monotonic() > deadline:
                raise SpecdialError(fault)
            time.sleep(values.CONFIRM_EVERY)


@contextlib.contextmanager
def _explained(client: Client, writes: bool = False) -> Iterator[None]:
    unknown = " The change may still be made." if writes else ""
    try:
        yield
    except RequestError as error:
        raise SpecdialError(_refusal(error, writes)) from None
    except SpecdialError:
        raise
    except OSError as error:
        if isinstance(cause(error), TimeoutError):
            raise SpecdialError(f"It gave no reply in {client.timeout:g} s.{unknown}") from None
        raise SpecdialError(f"It cannot be reached: {cause(error)}.{unknown}") from None
    except (ValueError, RecursionError):
        raise SpecdialError(NOT_SGLANG) from None


def _refusal(error: RequestError, writes: bool) -> str:
    if error.status == 401:
        flag = "--admin-api-key" if writes else "--api-key"
        return f"It answered 401. Give its key with {flag}."
    if error.status == 403 and writes:
        return "It answered 403. It takes changes only if it was started with --admin-api-key."
    if error.status == 400 and writes:
        return f"It refused: {_detail(error.body)}"
    if error.status == 404:
        return NOT_SGLANG
    return f"It answered {error.status}: {_detail(error.body)}"


class Servers:
    """The servers that were named, and the workers that the named routers have at each asking."""

    def __init__(self, args: argparse.Namespace) -> None:
        """Every URL is checked before any server is asked."""
        self.key, self.admin_key = addresses.keys(args)
        self.router_key = addresses.router_key(args)
        self.timeout = args.timeout
        self.urls = dict.fromkeys(_base(url, place) for place, url in enumerate(args.urls, 1))

    def ask(self, question: Callable[[Replica], Answer]) -> list[Answer]:
        def answer(found: Replica | Answer) -> Answer:
            if isinstance(found, Answer):
                return found
            try:
                return question(found)
            except SpecdialError as error:
                return Answer(found.url, [], one_line(error), router=found.router)

        with ThreadPoolExecutor(AT_ONCE) as pool:
            every = [each for behind in pool.map(self._behind, self.urls) for each in behind]
            # Routers may share workers. A router's own faults are all kept.
            once = {each.url if isinstance(each, Replica) else id(each): each for each in every}
            return list(pool.map(answer, once.values()))

    def _behind(self, url: str) -> list[Replica | Answer]:
        """The servers that this URL stands for, and an answer for each fault in finding them."""
        keys = dict.fromkeys([self.key, self.key or self.admin_key])
        as_server = [Client(url, key, self.timeout) for key in keys]
        as_router = Client(url, self.router_key or self.key, self.timeout)
        try:
            with _explained(as_router):
                workers = routers.workers(as_server, as_router)
        except SpecdialError as error:
            return [Answer(url, [], one_line(error))]
        if workers is None:
            return [self._replica(url, None)]
        return [self._worker(worker, url) for worker in workers]

    def _worker(self, listed: str, router: str) -> Replica | Answer:
        try:
            return self._replica(routers.address(listed, router), router)
        except SpecdialError as error:
            return Answer(router, [], str(error))

    def _replica(self, url: str, router: str | None) -> Replica:
        router = None if url in self.urls else router
        return Replica(url, self.key, self.admin_key, self.timeout, router)


def failures(answers: list[Answer]) -> list[str]:
    return [f"specdial: {answer.url}: {answer.error}" for answer in answers if answer.error]


def went_well(answers: list[Answer]) -> bool:
    return not failures(answers) and any(answer.ranks for answer in answers)


def as_json(answers: list[Answer]) -> str:
    servers = [
        {"url": answer.url, "error": answer.error, "ranks": answer.ranks}
        | ({"before": answer.before} if answer.before else {})
        | ({"router": answer.router} if answer.router else {})
        for answer in answers
    ]
    ok = went_well(answers)
    return json.dumps(
        {"format": FORMAT, "time": round(time.time(), 3), "ok": ok, "servers": servers}
    )
