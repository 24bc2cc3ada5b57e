"""Replaces several files, all or none.

A forked child in its own session does the writing. If the parent is killed the child finishes,
and if the child fails or is killed the parent rolls back. Should both die at once, every file is
still whole, the server refuses specdial's flags, and the next run finishes the job.
"""

import contextlib
import fcntl
import os
import shutil
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path

from specdial.errors import SpecdialError

Contents = Mapping[Path, bytes | None]  # None stands for no file


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, which leaves no file behind and works on a read-only tree."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def require_writable(paths: list[Path]) -> None:
    for path in paths:
        if path.is_symlink():
            raise SpecdialError(
                f"{path} is a symbolic link, so other environments may share it. Reinstall "
                "SGLang as copies (uv: --link-mode copy). Nothing was changed."
            )
        for item in filter(Path.exists, (path, path.parent)):
            # The mode is checked too because os.access lets root through.
            if not (os.access(item, os.W_OK) and item.stat().st_mode & 0o222):
                raise SpecdialError(
                    f"Cannot write {path}: {item} is read-only. Make it writable, run as its "
                    "owner, or patch while building the image. Nothing was changed."
                )


def commit(contents: Contents) -> None:
    if not contents:
        return
    originals = {path: _read(path) for path in contents}
    reader, writer = os.pipe()
    stops = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        child = os.fork()
        if child == 0:
            _write_and_exit(contents, writer)
        os.close(writer)
        with os.fdopen(reader) as errors:
            reason = errors.read()
        if os.waitpid(child, 0)[1] != 0:
            _write({path: old for path, old in originals.items() if _read(path) != old})
            for path in contents:
                _staged(path).unlink(missing_ok=True)
            raise SpecdialError(
                f"Writing failed ({reason or 'the writer was killed'}), so every file was left "
                "as it was. Remove the cause and run the command again."
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def discard_staged(folder: Path) -> None:
    """Removes what a run that was killed outright left behind."""
    for staged in folder.rglob(_staged(Path("*")).name):
        staged.unlink()


def _write_and_exit(contents: Contents, errors: int) -> None:
    status = 1
    try:
        os.setsid()
        _write(contents)
        status = 0
    except OSError as error:
        os.write(errors, str(error).encode())
    finally:
        os._exit(status)


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _staged(path: Path) -> Path:
    return path.with_name(f".{path.name}.specdial-new")


def _write(contents: Contents) -> None:
    """Renames new files into place: writing in place would alter every hard link to the old."""
    for path, content in contents.items():
        if content is not None:
            _stage(path, content)
    for path, content in contents.items():
        if content is None:
            path.unlink(missing_ok=True)
        else:
            _staged(path).replace(path)
        # Bytecode is validated by size and whole seconds at best, and in some images not at all.
        for cached in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            with contextlib.suppress(OSError):
                cached.unlink()


def _stage(path: Path, content: bytes) -> None:
    staged = _staged(path)
    with staged.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, staged)
        with contextlib.suppress(PermissionError):
            os.chown(staged, path.stat().st_uid, path.stat().st_gid)
