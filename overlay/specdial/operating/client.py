"""A small client for SGLang's native routes. Each error of requests is an OSError."""

import contextlib
import json
import ssl
import time
from collections.abc import Iterator, Sequence
from typing import Any

import requests

from specdial.control.status import by_rank
from specdial.errors import SpecdialError

HEADERS = {
    "Content-Type": "application/json",
    "Accept-Encoding": "identity",  # compression would hold a stream's tokens back
    "Connection": "close",
}


class RequestError(SpecdialError):
    def __init__(self, url: str, status: int, body: str) -> None:
        super().__init__(f"{url} answered {status}: {body}")
        self.status = status
        self.body = body


def greedy(tokens: int, **more: Any) -> dict[str, Any]:
    """Sampling parameters for exactly this many tokens."""
    return {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True, **more}


def cause(error: BaseException) -> BaseException:
    """What requests and urllib3 have wrapped in many words, such as "Connection refused"."""
    while error.__context__ and type(error).__module__.startswith(("requests.", "urllib3.")):
        error = error.__context__
    return error


def _direct_session() -> requests.Session:
    """It uses no proxy and no .netrc, and trusts the system's certificates."""
    session = requests.Session()
    session.trust_env = False
    certificates = ssl.get_default_verify_paths()
    session.verify = certificates.cafile or certificates.capath or True
    return session


class Client:
    def __init__(self, url: str, key: str | None = None, timeout: float = 600) -> None:
        self.url = url.rstrip("/")
        self.key = key
        self.timeout = timeout

    @contextlib.contextmanager
    def _open(self, path: str, body: Any) -> Iterator[requests.Response]:
        url = self.url + path
        headers = dict(HEADERS)
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        method = "GET" if body is None else "POST"
        data = None if body is None else json.dumps(body).encode()  # `json=` refuses infinities
        # A session for each request, since threads share a client.
        with (
            _direct_session() as session,
            session.request(
                method, url, data=data, headers=headers, timeout=self.timeout, stream=True
            ) as response,
        ):
            if response.status_code >= 300:
                text = response.content.decode(errors="replace")
                raise RequestError(url, response.status_code, text)
            yield response

    def call(self, path: str, body: Any = None) -> Any:
        with self._open(path, body) as response:
            content = response.content
            kind = response.headers.get("Content-Type", "").partition(";")[0]
        if content and kind.strip().lower() == "application/json":
            return json.loads(content)
        return content.decode()

    def stream(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """A stream that is cut short just ends. Its last event then has no `finish_reason`."""
        with (
            contextlib.suppress(requests.exceptions.ChunkedEncodingError),
            self._open("/generate", {**body, "stream": True}) as response,
        ):
            # Events are timed, so none may wait for a buffer to fill. None reads chunk by chunk.
            size = None if response.raw.chunked else 1
            for line in response.iter_lines(size):
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def generate(
        self, prompts: Sequence[list[int]], sampling: Any, **more: Any
    ) -> list[dict[str, Any]]:
        """Token ids reach the scheduler as one batch. Texts would arrive one by one."""
        body = {"input_ids": list(prompts), "sampling_params": sampling, **more}
        return list(self.call("/generate", body))

    def rate(self, prompts: Sequence[list[int]], tokens: int) -> float:
        """Tokens per second over one burst from an empty cache, prefill included."""
        self.flush_cache()
        started = time.perf_counter()
        self.generate(prompts, greedy(tokens))
        return len(prompts) * tokens / (time.perf_counter() - started)

    def statuses(self) -> list[dict[str, Any]]:
        """The `specdial` block of each DP rank."""
        states = by_rank(self.call("/server_info")["internal_states"])
        return [state["specdial"] for state in states]

    def status(self) -> dict[str, Any]:
        return self.statuses()[0]

    def set(self, **server_args: Any) -> None:
        self.call("/set_internal_state", {"server_args": server_args})

    def flush_cache(self, attempts: int = 100) -> None:
        """Under overlap scheduling the server is busy for a step after its last answer."""
        for remaining in reversed(range(attempts)):
            try:
                self.call("/flush_cache", {})
                return
            except RequestError:
                if not remaining:
                    raise
                time.sleep(0.1)
