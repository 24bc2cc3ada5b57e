"""`--speculative-auto-state`: what `auto` has learnt, in a file that servers may share."""

import base64
import contextlib
import fcntl
import glob
import json
import logging
import os
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from specdial.control.auto import Planner
from specdial.control.memory import recall, remember
from specdial.errors import SpecdialError
from specdial.quoting import shown

logger = logging.getLogger("specdial")

FLAG = "--speculative-auto-state"
KIND, FORMAT = "specdial auto state", 2
READABLE = (1, FORMAT)  # Format 2 adds each server's modes, and what lookup has learnt.
WRITE_EVERY = 10.0  # seconds. SGLang kills its schedulers, so nothing can be written at the end.
STALE_DAYS = 30  # by then drivers, kernels and traffic have moved
MOST_SERVERS = 16  # in one file; the oldest makes room
MOST_BYTES = 32 << 20  # several times what that many take
TAG = "[0-9a-f]" * 8  # It matches what makes a temporary name unique.


class Unusable(Exception):
    """The message completes "The file ..."."""


class OutOfReach(Unusable):
    """It may well be sound, so it is left as it is."""


def require_writable(value: object) -> None:
    try:
        path = Path(str(value)).expanduser()
        is_other = path.exists() and not path.is_file()
    except (OSError, RuntimeError) as error:  # the second is for an unknown ~user
        reason = getattr(error, "strerror", "No such home folder")
        raise SpecdialError(f"{FLAG}: cannot use {shown(value)}: {reason}. Name another.") from None
    if is_other:
        raise SpecdialError(f"{FLAG}: {path} is not a file. Name one, such as auto.json.")
    if not path.parent.is_dir():
        raise SpecdialError(f"{FLAG}: the folder {path.parent} does not exist. Create it.")


class StateFile:
    def __init__(self, path: str | Path, key: Mapping[str, str]) -> None:
        """`key` names all that makes one server's timings unlike another's."""
        self.path = Path(path).expanduser().resolve()  # a link's target is replaced, not the link
        self.key = dict(key)
        self.latest: dict[str, np.ndarray] = {}
        self.changed = threading.Event()
        self.writer: threading.Thread | None = None
        self.failure: str | None = None  # Why the latest save failed, if it did.
        self.on_save: Callable[[str | None], None] = lambda failure: None

    def load(self, planner: Planner) -> str:
        """Returns what happened, for the status."""
        if not self.path.exists():
            logger.info("specdial: auto starts afresh, and will save to %s.", self.path)
            return "new"
        try:
            self._load(planner)
        except Unusable as reason:
            logger.warning("specdial: auto starts afresh, since %s %s.", self.path, reason)
            return f"fresh start: the file {reason}"
        logger.info("specdial: auto starts from %s.", self.path)
        return "loaded"

    def _load(self, planner: Planner) -> None:
        servers = self._servers()
        if not servers:
            raise Unusable("holds no server")
        entry = min(servers, key=lambda each: len(self._differing(each)))
        if names := self._differing(entry):
            raise Unusable(f"is for another server, with a different {' and '.join(names)}")
        if time.time() - entry["saved"] > STALE_DAYS * 86400:
            raise Unusable(f"is over {STALE_DAYS} days old")
        try:
            recall(planner, {name: _decode(text) for name, text in entry["arrays"].items()})
        except (ValueError, TypeError, zlib.error) as error:
            raise Unusable(f"is damaged ({error})") from None

    def _differing(self, entry: Mapping[str, Any]) -> list[str]:
        return [name for name, value in self.key.items() if entry["key"].get(name) != value]

    def _servers(self) -> list[dict[str, Any]]:
        try:
            if self.path.stat().st_size > MOST_BYTES:
                raise Unusable("is too large to be a state of auto")
            content = json.loads(self.path.read_bytes())
        except OSError as error:
            raise OutOfReach(f"cannot be read ({error.strerror})") from None
        except (ValueError, RecursionError):
            raise Unusable("is damaged, or not JSON") from None
        if not isinstance(content, dict) or content.get("kind") != KIND:
            raise Unusable("is not a state of auto")
        if content.get("format") not in READABLE:
            raise OutOfReach(f"is in a later format than {FORMAT}, which this specdial reads")
        servers = content.get("servers")
        if not isinstance(servers, list) or not all(map(_is_entry, servers)):
            raise Unusable("is damaged")
        return servers

    def keep(self, planner: Planner) -> None:
        """Runs between steps, so it leaves the writing to a thread."""
        self.latest = remember(planner)
        self.changed.set()
        if self.writer is None:
            self.writer = threading.Thread(target=self._keep_writing, daemon=True)
            self.writer.start()

    def _keep_writing(self) -> None:
        while self.changed.wait():
            self.changed.clear()
            self.save()
            time.sleep(WRITE_EVERY)

    def save(self) -> None:
        try:
            self.write(self.latest)
            self.failure = None
        except OSError as error:
            if not self.failure:
                logger.warning("specdial: cannot save to %s: %s.", self.path, error.strerror)
            self.failure = f"not saved to {self.path}: {error.strerror}"
        self.on_save(self.failure)

    def write(self, memory: Mapping[str, np.ndarray]) -> None:
        arrays = {name: _encode(array) for name, array in memory.items()}
        ours = {"key": self.key, "saved": time.time(), "arrays": arrays}
        with self._locked():
            # No other save is under way, so these are from saves that were killed.
            for left in self.path.parent.glob(f"{glob.escape(self.path.name)}.{TAG}.tmp"):
                with contextlib.suppress(OSError):  # It may be another user's.
                    left.unlink()
            self._replace([ours, *self._others()][:MOST_SERVERS])

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Servers take turns, or one would write back the entries that it read too early."""
        lock = self.path.with_name(f"{self.path.name}.lock")
        # NFS locks only a file that is open for writing, which another user's may not allow.
        is_foreign = lock.exists() and not os.access(lock, os.W_OK)
        with lock.open("r" if is_foreign else "a") as file:
            with contextlib.suppress(OSError):  # A file system that has no locks can still save.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _replace(self, servers: list[dict[str, Any]]) -> None:
        temporary = self._beside("tmp")
        try:
            with temporary.open("w") as file:
                json.dump({"kind": KIND, "format": FORMAT, "servers": servers}, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path)
        finally:
            temporary.unlink(missing_ok=True)

    def _others(self) -> list[dict[str, Any]]:
        """Other servers' entries. A file that cannot be used may be wanted, so it is set aside."""
        if not self.path.exists():
            return []
        try:
            return [entry for entry in self._servers() if self._differing(entry)]
        except OutOfReach as reason:
            raise OSError(0, f"it {reason}") from None
        except Unusable as reason:
            aside = self.path.rename(self._beside("bak"))
            logger.warning("specdial: %s %s, so it was moved to %s.", self.path, reason, aside)
            return []

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{uuid.uuid4().hex[:8]}.{suffix}")


def _is_entry(entry: object) -> bool:
    match entry:
        case {"key": dict(), "saved": float(saved) | int(saved), "arrays": dict()}:
            return 0 <= saved < 1e12  # a time, and so neither NaN nor too large for a float
    return False


def _encode(array: np.ndarray) -> str:
    """zlib is there for its checksum, so level 0 leaves the bytes as they are."""
    return base64.b64encode(zlib.compress(array.astype("<f8").tobytes(), level=0)).decode()


def _decode(text: str) -> np.ndarray:
    inflater = zlib.decompressobj()
    content = inflater.decompress(base64.b64decode(text), MOST_BYTES)
    if not inflater.eof:
        raise ValueError("an array is cut short")
    return np.frombuffer(content, dtype="<f8")
