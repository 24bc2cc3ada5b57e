"""A model's files, in a folder or on the Hub. A Hub file is read in ranges, not downloaded."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from specdial.errors import SpecdialError
from specdial.files.documents import LimitError, parse_json
from specdial.files.text import MOST_BYTES, size_text

CONFIG = "config.json"
MODELSCOPE = "SGLANG_USE_MODELSCOPE"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LFS_POINTER = b"version https://git-lfs"


class UnreadableError(SpecdialError):
    """There is no checkpoint to judge."""


class UnreachableError(UnreadableError):
    """The checkpoint may be sound, but its store cannot be asked from here."""


def uses_modelscope() -> bool:
    """Whether SGLang takes a name to be ModelScope's."""
    return os.environ.get(MODELSCOPE, "").lower() in ("1", "true", "yes", "y")


class Source:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.asked_revision, self.revision = name, revision, revision
        self.folder: Path | None = None
        self.parsed: set[str] = set()  # so that a file's warnings come once
        path = Path(name).expanduser()
        try:
            self.is_folder = bool(name) and path.is_dir()  # and not a cached copy from the Hub
            if self.is_folder:
                self.files = self._use_folder(path)
            elif path.is_file():
                raise UnreadableError(f"{name} is a file. Name the folder that holds it.")
            elif _HUB_NAME.fullmatch(name):
                self.files = self._list_hub()
            else:
                raise UnreadableError(f"There is no folder {name!r:.300}. Correct the path.")
        except OSError as error:
            raise UnreadableError(f"Cannot read {name:.300}: {error.strerror}.") from error

    def _use_folder(self, folder: Path) -> list[str]:
        self.folder = folder
        return sorted(path.name for path in folder.iterdir() if not path.is_dir())

    def _list_hub(self) -> list[str]:
        import huggingface_hub as hub
        from huggingface_hub import errors

        if uses_modelscope():  # a model of the same name on the Hub may be another
            raise UnreachableError(
                f"There is no folder {self.name}, and {MODELSCOPE} makes it a name on ModelScope, "
                "which this check does not read. Give the folder that holds its download."
            )
        try:
            info = hub.model_info(self.name, revision=self.revision, timeout=10)
        except Exception as error:  # each version of the client has its own HTTP library
            with contextlib.suppress(OSError, ValueError):
                cached = hub.snapshot_download(
                    self.name, revision=self.revision, local_files_only=True
                )
                return self._use_folder(Path(cached))
            denials = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
            if not isinstance(error, (*denials, errors.HFValidationError)):
                raise UnreachableError(
                    f"There is no folder {self.name}, and the Hub cannot be reached "
                    f"({_first_line(error)}). Check the network, or give a folder."
                ) from error
            raise UnreadableError(
                f"There is no folder {self.name}, and the Hub does not serve a model of that name "
                f"({_first_line(error)}). Correct the name, or log in with `hf auth login`."
            ) from error
        self.revision = info.sha or self.revision
        return sorted(file.rfilename for file in info.siblings or [] if "/" not in file.rfilename)

    def place(self, file: str) -> str:
        return f"{self.name.rstrip('/')}/{file}"

    def _open(self, file: str) -> IO[bytes]:
        if self.folder is not None:
            return (self.folder / file).open("rb")
        import huggingface_hub as hub

        cached = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        if isinstance(cached, str):
            return Path(cached).open("rb")
        remote: Any = hub.HfFileSystem()
        at = functools.partial(remote.open, self.place(file), "rb", block_size=1 << 16)
        try:
            return at(revision=self.revision)
        except OSError:  # a mirror of the Hub may serve a branch, and not its commit
            return at(revision=self.asked_revision)

    @contextlib.contextmanager
    def open(self, file: str) -> Iterator[IO[bytes]]:
        try:
            with self._open(file) as stream:
                yield stream
        except SpecdialError:
            raise
        except Exception as error:  # of the disk, the network, or a parser of a damaged file
            reason = getattr(error, "strerror", None) or _first_line(error)
            raise UnreadableError(
                f"Cannot read {self.place(file)}: {reason}. Check access, or fetch the file again."
            ) from error

    def refuse_pointer(self, file: str, start: bytes) -> None:
        if start.startswith(_LFS_POINTER):
            raise UnreadableError(
                f"{self.place(file)} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in that folder."
            )

    def read(self, file: str) -> bytes:
        with self.open(file) as stream:
            content = stream.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise UnreadableError(
                f"{self.place(file)} is above the limit of {size_text(MOST_BYTES)} for a file that "
                "is not weights. Fetch it again."
            )
        self.refuse_pointer(file, content)
        return content

    def json(self, file: str = CONFIG) -> dict[str, Any]:
        if file not in self.files:
            inner = sorted(self.folder.glob(f"*/{file}")) if self.folder else []
            way_out = f"Did you mean {inner[0].parent}?" if inner else "Correct the path."
            raise UnreadableError(f"{self.name} is not a model folder: it has no {file}. {way_out}")
        content = self.read(file)
        try:
            # Given bytes, json takes a BOM and UTF-16.
            value = parse_json(content, self.place(file), quiet=file in self.parsed)
            self.parsed.add(file)
        except LimitError as error:
            raise UnreadableError(str(error)) from None
        except ValueError as error:
            raise UnreadableError(
                f"{self.place(file)} is not valid JSON: {error}. Mend it, or fetch it again."
            ) from error
        if not isinstance(value, dict):
            raise UnreadableError(f"{self.place(file)} is not a JSON object. Fetch it again.")
        return value


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:200] or type(error).__name__
