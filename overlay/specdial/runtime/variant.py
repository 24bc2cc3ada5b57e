"""A set of attribute values that is in force for one step at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any


class Variant:
    def __init__(self) -> None:
        self.changes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._saved: list[list[dict[str, Any]]] = []

    @contextlib.contextmanager
    def recording(self, *owners: Any) -> Iterator[None]:
        """Notes what the block assigns on these objects, and undoes it."""
        live = [owner.__dict__ for owner in owners]
        before = [dict(attributes) for attributes in live]
        yield
        for now, old in zip(live, before, strict=True):
            self.changes.append((now, {key: now[key] for key in old if now[key] is not old[key]}))
            now.update(old)

    def applied(self) -> "Variant":
        """For a `with` block. Every step has one, so it is not a generator."""
        return self

    def __enter__(self) -> None:
        self._saved.append([{key: owner[key] for key in new} for owner, new in self.changes])
        for owner, new in self.changes:
            owner.update(new)

    def __exit__(self, *_: object) -> None:
        for (owner, _new), old in zip(self.changes, self._saved.pop(), strict=True):
            owner.update(old)
