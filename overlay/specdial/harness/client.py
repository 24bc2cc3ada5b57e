"""A small client for SGLang's native routes."""

import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from typing import Any

from specdial.errors import SpecdialError

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class RequestError(SpecdialError):
    def __init__(self, url: str, status: int, body: str) -> None:
        super().__init__(f"{url} answered {status}: {body}")
        self.status, self.body = status, body


def greedy(tokens: int, **more: Any) -> dict[str, Any]:
    """Sampling parameters for exactly this many tokens."""
    return {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True, **more}


class Client:
    def __init__(self, url: str, key: str | None = None, timeout: float = 600) -> None:
        self.url, self.key, self.timeout = url.rstrip("/"), key, timeout

    def _open(self, path: str, body: Any) -> Any:
        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            return _DIRECT.open(request, timeout=self.timeout)
        except urllib.error.HTTPError as error:
            text = error.read().decode(errors="replace")
            raise RequestError(request.full_url, error.code, text) from None

    def call(self, path: str, body: Any = None) -> Any:
        with self._open(path, body) as response:
            content = response.read()
            is_json = response.headers.get_content_type() == "application/json"
        return json.loads(content) if is_json and content else content.decode()

    def stream(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._open("/generate", {**body, "stream": True}) as response:
            for line in response:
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
        return [state["specdial"] for state in self.call("/server_info")["internal_states"]]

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
