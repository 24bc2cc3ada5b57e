"""Keeps streamed requests running on a server, and notes when each one's tokens arrive."""

import contextlib
import itertools
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from specdial.errors import SpecdialError
from specdial.operating.client import Client, RequestError, cause

ACCEPTED = ("spec_num_correct_drafts", "spec_accept_token_num")  # by release
SLOWEST = 100  # seconds of waiting for one of a clock, which stands still on an idle server
now = time.perf_counter


def accepted(meta: dict[str, Any]) -> int:
    return next((int(meta[key]) for key in ACCEPTED if key in meta), 0)


class Request(NamedTuple):
    tokens: list[int]
    sampling: Mapping[str, Any] = {}  # its own settings, which override the traffic's
    salt: str | None = None  # it shares cached prefixes only with requests of the same salt


Prompt = list[int] | Request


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


@dataclass
class _Group:
    """Requests that came together, and those that followed them."""

    streams: list[Stream] = field(default_factory=list)
    queue: Iterator[Prompt] | None = None  # the ones to follow, if it has its own


class Traffic:
    def __init__(
        self,
        client: Client,
        admin: Client,
        prompts: Iterator[Prompt],
        sampling: dict[str, Any],
        clock: Callable[[], float] = now,
    ) -> None:
        """Every time is read from `clock`, which may run slower than the wall's."""
        self._clock = clock
        self._skipped = 0.0  # seconds in which nothing ran, and that were not waited for
        self.client, self.admin, self.prompts, self.sampling = client, admin, prompts, sampling
        self.streams: list[Stream] = []
        self.replacing = False  # whether a request that ends is followed by another
        self.watched: Stream | None = None
        self._changed, self._error = threading.Condition(), ""
        self._groups: list[_Group] = []
        self._open: set[str] = set()

    def now(self) -> float:
        return self._clock() + self._skipped

    @property
    def running(self) -> int:
        """Requests that were sent and have not ended."""
        return len(self._open)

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
        self._groups.append(_Group())
        return self._send(count, self._groups[-1])

    def serve(self, clients: int, prompts: Iterable[Prompt]) -> list[Stream]:
        """Each client sends the next prompt once its answer has ended. The list grows with them."""
        group = _Group(queue=iter(prompts))
        self._groups.append(group)
        self._send(clients, group)
        return group.streams

    def send_at(self, moment: float, prompt: Prompt, most_open: int) -> None:
        """A request that has to wait here is timed from the moment when it was due."""
        self.wait(lambda: not self.running, max(moment - self.now(), 0))
        if not self.running:  # an idle server has nothing to show, and its own clock stands still
            self._skipped += max(moment - self.now(), 0)
        self.wait(lambda: self.running < most_open)
        self._groups.append(_Group(queue=iter([prompt])))
        self._send(1, self._groups[-1], min(moment, self.now()))

    def finish(self) -> None:
        """Waits until every answer is whole."""
        self.replacing = False
        self.wait(lambda: not self.running)

    def drop(self, keep: int) -> None:
        """Aborts the requests of all but the first `keep` calls to `add`, and waits for them."""
        groups = self._groups[keep:]
        deadline = now() + self.client.timeout
        # An abort that overtakes its request is lost, so it is sent again.
        while self._abort(keep) and now() < deadline:
            self.wait(lambda: all(s.ended for group in groups for s in group.streams), 1)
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
            open_ = [s for group in self._groups[keep:] for s in group.streams if not s.ended]
            fresh = [stream for stream in open_ if not stream.dropped]
            for stream in open_:
                stream.dropped = True
        # The scheduler aborts every id that starts with the given one: see `_send`.
        rids = {stream.rid for stream in fresh or open_}
        for rid in sorted(rids):
            if "-" not in rid or rid.partition("-")[0] not in rids:
                self.admin.call("/abort_request", {"rid": rid})
        return bool(open_)

    def _send(self, count: int, group: _Group, due: float | None = None) -> list[Stream]:
        name = uuid.uuid4().hex
        sent = self.now() if due is None else due
        with self._changed:
            prompts = itertools.islice(group.queue or self.prompts, count)
            requests = [each if isinstance(each, Request) else Request(each) for each in prompts]
            rids = [f"{name}-{n:06}" if n else name for n in range(len(requests))]
            streams = [Stream(rid, [sent]) for rid in rids]
            self.streams += streams
            group.streams += streams
            self._open.update(rids)
        # Before SGLang 0.5.19, a batch takes only one salt.
        pairs = zip(requests, streams, strict=True)
        for salt, batch in itertools.groupby(pairs, key=lambda pair: pair[0].salt):
            self._post(list(batch), salt, group)
        return streams

    def _post(self, batch: list[tuple[Request, Stream]], salt: str | None, group: _Group) -> None:
        streams = [stream for _, stream in batch]
        body = {
            "input_ids": [request.tokens for request, _ in batch],
            "rid": [stream.rid for stream in streams],
            "sampling_params": [{**self.sampling, **request.sampling} for request, _ in batch],
            "extra_key": salt,
        }
        threading.Thread(target=self._receive, args=(body, streams, group), daemon=True).start()

    def _receive(self, body: dict[str, Any], streams: list[Stream], group: _Group) -> None:
        by_rid, error = {stream.rid: stream for stream in streams}, ""
        try:
            for chunk in self.client.stream(body):
                if "error" not in chunk:
                    self._note(by_rid[chunk["meta_info"]["id"]], chunk["meta_info"], group)
                elif not all(stream.dropped or stream.ended for stream in streams):
                    error = f"The server refused a request: {chunk['error'].get('message')}"
                    break
        except (OSError, ValueError, KeyError, RequestError) as failure:
            error = f"A request failed: {cause(failure)}"
        with self._changed:
            for stream in streams:
                if not (stream.ended or stream.dropped):
                    error = error or "The server closed a request before its end."
                stream.ended = stream.ended or self.now()
                self._open.discard(stream.rid)
            self._error = self._error or error
            self._changed.notify_all()

    def _note(self, stream: Stream, meta: dict[str, Any], group: _Group) -> None:
        moment = self.now()
        with self._changed:
            stream.last = meta
            if meta.get("completion_tokens", 0) > stream.counts[-1]:
                stream.times.append(moment)
                stream.counts.append(meta["completion_tokens"])
            if (reason := meta.get("finish_reason")) and not stream.ended:
                stream.ended = moment
                self._open.discard(stream.rid)
                if reason.get("type") == "abort" and not stream.dropped:
                    self._error = f"The server aborted a request: {reason.get('message')}"
                elif (self.replacing or group.queue) and not stream.dropped:
                    self._send(1, group)
            # Waking the caller for every token would take time from the server.
            if stream.ended or len(stream.times) <= 2 or stream is self.watched:
                self._changed.notify_all()
