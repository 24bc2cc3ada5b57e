"""Unified diffs, applied in memory and by exact content.

`git apply` and `patch` take the match nearest to a line number. Here line numbers are ignored
and a hunk must match exactly one place, so an edit elsewhere in the file can never misplace it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from specdial.errors import SpecdialError

_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")


class ConflictError(SpecdialError):
    """A file does not hold the lines that a hunk expects."""


@dataclass(frozen=True)
class Hunk:
    path: str  # relative to the sglang package
    line: int = field(compare=False)  # in the released file; for messages only
    before: tuple[bytes, ...]
    after: tuple[bytes, ...]

    def is_applied(self, content: bytes) -> bool:
        return len(_find(content, self.after)) == 1

    def fits(self, content: bytes) -> bool:
        return len(_find(content, self.before)) == 1

    def apply(self, content: bytes) -> bytes:
        places = _find(content, self.before)
        if len(places) != 1:
            problem = "occur more than once" if places else "have been changed"
            raise ConflictError(
                f"{self.path}: the lines that specdial patches near line {self.line} {problem}"
            )
        return _replace(content, places[0], self.before, self.after)

    def undo(self, content: bytes) -> bytes:
        """Leaves a file without this hunk alone, as after SGLang is reinstalled."""
        if self.is_applied(content):
            return _replace(content, _find(content, self.after)[0], self.after, self.before)
        return content

    def left_traces(self, content: bytes) -> bool:
        """Every hunk adds a line that names specdial, which shows where one was edited."""
        marks = {line for line in self.after if b"specdial" in line}
        return b"specdial" in content and not marks.isdisjoint(content.splitlines())


def applied(patch: str, read: Callable[[str], bytes | None]) -> dict[str, bytes]:
    """The files that a patch changes, as it leaves them."""
    files: dict[str, bytes] = {}
    for hunk in parse(patch):
        content = files.get(hunk.path) or read(hunk.path)
        if content is None:
            raise ConflictError(f"{hunk.path} is gone")
        files[hunk.path] = hunk.apply(content)
    return files


def _find(content: bytes, block: tuple[bytes, ...]) -> list[int]:
    if max(block, key=len) not in content:  # most hunks that are tried are another release's
        return []
    lines = content.splitlines()
    return [
        index
        for index, line in enumerate(lines)
        if line == block[0] and tuple(lines[index : index + len(block)]) == block
    ]


def _replace(content: bytes, start: int, old: tuple[bytes, ...], new: tuple[bytes, ...]) -> bytes:
    lines = content.splitlines(keepends=True)
    ending = b"\r\n" if lines[start].endswith(b"\r\n") else b"\n"
    middle = [line + ending for line in new]
    # The outer lines are context: they keep their own endings, or their lack of one.
    if old[-1] == new[-1]:
        middle[-1] = lines[start + len(old) - 1]
    return b"".join([*lines[:start], *middle, *lines[start + len(old) :]])


def parse(patch: str) -> list[Hunk]:
    hunks, path = [], ""
    lines = iter(patch.splitlines())
    for line in lines:
        if line.startswith("+++ b/sglang/"):
            path = line.removeprefix("+++ b/sglang/")
        elif header := _HUNK.match(line):
            before: list[bytes] = []
            after: list[bytes] = []
            while len(before) < int(header[2] or 1) or len(after) < int(header[3] or 1):
                body = next(lines, None)
                if body is None:
                    raise SpecdialError(f"A patch for {path} is cut short. Reinstall specdial.")
                if not body.startswith("+"):
                    before.append(body[1:].encode())
                if not body.startswith("-"):
                    after.append(body[1:].encode())
            hunks.append(Hunk(path, int(header[1]), tuple(before), tuple(after)))
    return hunks
