"""A set of attribute values that is in force for one step at a time."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from specdial.errors import SpecdialError

_ABSENT = object()


class Variant:
    def __init__(self) -> None:
        self.changes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._saved: list[list[tuple[dict[str, Any], str, Any]]] = []

    @contextlib.contextmanager
    def recording(self, *owners: Any) -> Iterator[None]:
        """Notes what the block assigns on these objects, and undoes it.

        It raises if the block deletes an attribute, or edits a list, set or dict in place: that
        would hold at every depth.
        """
        before = [dict(vars(owner)) for owner in owners]
        contents = [_containers(attributes) for attributes in before]
        try:
            yield
        except Exception:
            for owner, old in zip(owners, before, strict=True):
                vars(owner).clear()
                vars(owner).update(old)
            raise
        for owner, old, held in zip(owners, before, contents, strict=True):
            now = vars(owner)
            lasting = [name for name in old if name not in now]
            lasting += [name for name in held if _items(old[name]) != _items(held[name])]
            if lasting:
                raise SpecdialError(
                    f"specdial cannot undo SGLang's change to {type(owner).__name__}.{lasting[0]}, "
                    "so it cannot keep its depths apart. Use a supported release of SGLang, or "
                    "remove specdial's flags."
                )
            new = {name: now[name] for name in now if now[name] is not old.get(name, _ABSENT)}
            self.changes.append((now, new))
            for name in new.keys() - old.keys():
                del now[name]
            now.update(old)

    def part(self, *owners: Any) -> "Variant":
        """The changes to these objects alone."""
        part, wanted = Variant(), {id(vars(owner)) for owner in owners}
        part.changes = [change for change in self.changes if id(change[0]) in wanted]
        return part

    def values(self, name_part: str) -> list[Any]:
        """What it assigns to the attributes with this in their names, but for None."""
        assigned = (item for _, new in self.changes for item in new.items())
        return [value for name, value in assigned if name_part in name and value is not None]

    def applied(self) -> "Variant":
        """The same as the variant itself in a `with` statement."""
        return self

    def __enter__(self) -> None:
        """Every step enters one, so it is no generator."""
        saved = []
        for owner, new in self.changes:
            for key in new:
                saved.append((owner, key, owner.get(key, _ABSENT)))
            owner.update(new)
        self._saved.append(saved)

    def __exit__(self, *_: object) -> None:
        for owner, key, old in self._saved.pop():
            if old is _ABSENT:
                del owner[key]
            else:
                owner[key] = old


def _containers(attributes: dict[str, Any]) -> dict[str, Any]:
    kinds = (list, set, dict)
    return {name: copy.copy(value) for name, value in attributes.items() if type(value) in kinds}


def _items(container: Any) -> Any:
    """By identity, since tensors have no plain equality."""
    if isinstance(container, dict):
        return {key: id(value) for key, value in container.items()}
    if isinstance(container, list):
        return [id(value) for value in container]
    return container
