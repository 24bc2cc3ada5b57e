"""Keeps streamed requests running on a server, and notes when each one's tokens arrive."""

import contextlib
import http.client
import itertools
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from specdial.errors import SpecdialError
from specdial.harness.client import Client

ACCEPTED = ("spec_num_correct_drafts", "spec_accept_token_num")  # by release
SLOWEST = 100  # seconds of waiting for one of a clock, which stands still on an idle server
now = time.perf_counter


def accepted(meta: dict[str, Any]) -> int:
    return next((int(meta[key]) for key in ACCEPTED if key in meta), 0)


@dataclass
class Stream:
    """One request. Its first point is when it was sent."""

    rid: str
    times: list[float]
    counts: list[int] = field(default_factory=lambda: [0])
    last: dict[str, Any] = field(default_factory=dict)  # its latest meta_info
    ended: float | None = None
    dropped: bool = False

    @property
    def started(self) -> bool:
        return len(self.times) > 1

    def tokens(self, start: float, end: float) -> float:
        """A step's tokens are spread over its time, so no interval gains or loses a whole step."""
        before, after = np.interp([start, end], self.times, self.counts)
        return float(after - before)


class Traffic:
    def __init__(
        self,
        client: Client,
        admin: Client,
        prompts: Iterator[list[int]],
        sampling: dict[str, Any],
        clock: Callable[[], float] = now,
    ) -> None:
        """Every time is read from `clock`, which may run slower than the wall's."""
        self.now = clock
        self.client, self.admin, self.prompts, self.sampling = client, admin, prompts, sampling
        self.streams: list[Stream] = []
        self.replacing = False  # whether a request that ends is followed by another
        self.watched: Stream | None = None
        self._changed, self._error = threading.Condition(), ""
        self._groups: list[list[Stream]] = []

    def __enter__(self) -> "Traffic":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.drop(0)
        else:
            with contextlib.suppress(OSError, SpecdialError):
                self._abort(0)

    def add(self, count: int) -> list[Stream]:
        """Sends them as one batch, so that one prefill admits them."""
        self._groups.append([])
        return self._send(count, self._groups[-1])

    def drop(self, keep: int) -> None:
        """Aborts the requests of all but the first `keep` calls to `add`, and waits for them."""
        groups = self._groups[keep:]
        deadline = now() + self.client.timeout
        # An abort that overtakes its request is lost, so it is sent again.
        while self._abort(keep) and now() < deadline:
            self.wait(lambda: all(s.ended for group in groups for s in group), 1)
        del self._groups[keep:]

    def wait(self, done: Callable[[], object], seconds: float | None = None) -> None:
        end, limit = self.now() + (seconds or 0), now() + SLOWEST * (seconds or 0)
        with self._changed:
            while not self._changed.wait_for(lambda: self._error or done(), seconds):
                if (left := end - self.now()) <= 0 or now() > limit:
                    break
                seconds = max(left, 0.005)
        if self._error:
            raise SpecdialError(self._error)

    def wait_steps(self, steps: int) -> None:
        """Until the oldest running request has had that many more."""
        with self._changed:
            running = (each for each in self.streams if not each.ended)
            stream = self.watched = next(running, self.streams[-1])  # none is, after a failure
            wanted = len(stream.times) + steps
        self.wait(lambda: stream.ended or len(stream.times) >= wanted)

    def _abort(self, keep: int) -> bool:
        with self._changed:
            open_ = [s for group in self._groups[keep:] for s in group if not s.ended]
            fresh = [stream for stream in open_ if not stream.dropped]
            for stream in open_:
                stream.dropped = True
        # The scheduler aborts every id that starts with the given one: see `_send`.
        rids = {stream.rid for stream in fresh or open_}
        for rid in sorted(rids):
            if "-" not in rid or rid.partition("-")[0] not in rids:
                self.admin.call("/abort_request", {"rid": rid})
        return bool(open_)

    def _send(self, count: int, group: list[Stream]) -> list[Stream]:
        name, sent = uuid.uuid4().hex, self.now()
        streams = [Stream(f"{name}-{n:06}" if n else name, [sent]) for n in range(count)]
        with self._changed:
            prompts = list(itertools.islice(self.prompts, count))
            self.streams += streams
            group += streams
        rids = [stream.rid for stream in streams]
        body = {"input_ids": prompts, "rid": rids, "sampling_params": self.sampling}
        threading.Thread(target=self._receive, args=(body, streams, group), daemon=True).start()
        return streams

    def _receive(self, body: dict[str, Any], streams: list[Stream], group: list[Stream]) -> None:
        by_rid, error = {stream.rid: stream for stream in streams}, ""
        try:
            for chunk in self.client.stream(body):
                if "error" not in chunk:
                    self._note(by_rid[chunk["meta_info"]["id"]], chunk["meta_info"], group)
                elif not all(stream.dropped or stream.ended for stream in streams):
                    error = f"The server refused a request: {chunk['error'].get('message')}"
                    break
        except (OSError, ValueError, KeyError, http.client.HTTPException) as failure:
            error = f"A request failed: {failure}"
        with self._changed:
            for stream in streams:
                if not (stream.ended or stream.dropped):
                    error = error or "The server closed a request before its end."
                stream.ended = stream.ended or self.now()
            self._error = self._error or error
            self._changed.notify_all()

    def _note(self, stream: Stream, meta: dict[str, Any], group: list[Stream]) -> None:
        moment = self.now()
        with self._changed:
            stream.last = meta
            if meta.get("completion_tokens", 0) > stream.counts[-1]:
                stream.times.append(moment)
                stream.counts.append(meta["completion_tokens"])
            if (reason := meta.get("finish_reason")) and not stream.ended:
                stream.ended = moment
                if reason.get("type") == "abort" and not stream.dropped:
                    self._error = f"The server aborted a request: {reason.get('message')}"
                elif self.replacing and not stream.dropped:
                    self._send(1, group)
            # Waking the caller for every token would take time from the server.
            if stream.ended or len(stream.times) <= 2 or stream is self.watched:
                self._changed.notify_all()
