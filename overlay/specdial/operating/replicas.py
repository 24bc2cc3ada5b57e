"""Asks several servers at once, so that one that is down or refuses holds up no other."""

import argparse
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from specdial.control.settings import Settings
from specdial.errors import SpecdialError
from specdial.numbers import number_or_nan
from specdial.operating import addresses, values
from specdial.operating.client import Client, RequestError, cause
from specdial.operating.values import Status

AT_ONCE = 64  # servers
LINE = 300  # characters of a server's own text
LONGEST_WAIT = 86400  # seconds
FORMAT = 1  # of --json
NOT_SGLANG = "It does not answer as an SGLang server does. Name each server, and not a router."


class Answer(NamedTuple):
    url: str
    ranks: list[Status]  # empty if it failed
    error: str | None = None
    before: str | None = None  # the setting that a change replaced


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
    add("urls", nargs="+", metavar="URL", help="a server, such as http://127.0.0.1:30000")
    add("--api-key", help="the servers' key; or set SPECDIAL_API_KEY")
    add("--admin-api-key", help="the servers' admin key; or set SPECDIAL_ADMIN_API_KEY")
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
    def __init__(self, url: str, key: str | None, admin_key: str | None, timeout: float) -> None:
        """Either key stands in for the other, since a server may have only one."""
        self.url = url
        self.reader = Client(url, key or admin_key, timeout)
        self.admin = Client(url, admin_key or key, timeout)

    def status(self) -> Answer:
        return Answer(self.url, self._ranks())

    def change(self, settings: Settings) -> Answer:
        before = values.describe(self._ranks()[0])
        self._call(self.admin, "/set_internal_state", {"server_args": values.changes(settings)})
        deadline = time.monotonic() + min(values.CONFIRM_SECONDS, self.reader.timeout)
        while True:
            try:
                ranks = self._ranks()
            except SpecdialError as error:
                raise SpecdialError(f"It took the change, but did not confirm. {error}") from None
            fault = values.unconfirmed(ranks, settings)
            if fault is None:
                return Answer(self.url, ranks, before=before)
            if time.monotonic() > deadline:
                raise SpecdialError(fault)
            time.sleep(values.CONFIRM_EVERY)

    def _ranks(self) -> list[Status]:
        match self._call(self.reader, "/server_info"):
            case {"internal_states": [dict(), *_] as states} if all(
                isinstance(state, dict) for state in states
            ):
                return values.statuses(states)
        raise SpecdialError(NOT_SGLANG)

    def _call(self, client: Client, path: str, body: Any = None) -> Any:
        writes = body is not None
        unknown = " The change may still be made." if writes else ""
        try:
            return client.call(path, body)
        except RequestError as error:
            raise SpecdialError(_refusal(error, writes)) from None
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


def named(args: argparse.Namespace) -> list[Replica]:
    """Every URL is checked before any server is asked."""
    key, admin_key = addresses.keys(args)
    urls = dict.fromkeys(_base(url, position) for position, url in enumerate(args.urls, 1))
    return [Replica(url, key, admin_key, args.timeout) for url in urls]


def ask_all(replicas: list[Replica], ask: Callable[[Replica], Answer]) -> list[Answer]:
    def answer(replica: Replica) -> Answer:
        try:
            return ask(replica)
        except SpecdialError as error:
            return Answer(replica.url, [], one_line(error))

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(answer, replicas))


def failures(answers: list[Answer]) -> list[str]:
    return [f"specdial: {answer.url}: {answer.error}" for answer in answers if answer.error]


def as_json(answers: list[Answer]) -> str:
    servers = [
        {"url": answer.url, "error": answer.error, "ranks": answer.ranks}
        | ({"before": answer.before} if answer.before else {})
        for answer in answers
    ]
    ok = not failures(answers)
    return json.dumps(
        {"format": FORMAT, "time": round(time.time(), 3), "ok": ok, "servers": servers}
    )
