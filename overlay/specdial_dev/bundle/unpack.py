"""The archive's `__main__`. Compiled extensions and nvcc need real files, so it unpacks itself."""

import hashlib
import os
import platform
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

MADE_FOR = "Python 3.12 on Linux x86_64"
PAYLOAD = "site.tar.xz"


def unpacked(archive: Path) -> Path:
    """Kept, so that a second run finds its bytecode and its compiled kernels."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "specdial")
    site = cache / f"bundle-{hashlib.sha256(archive.read_bytes()).hexdigest()[:12]}"
    if not site.exists():
        print(f"Unpacking into {site} ...", flush=True)
        cache.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=cache) as folder,
            zipfile.ZipFile(archive) as files,
            tarfile.open(fileobj=files.open(PAYLOAD), mode="r|xz") as payload,
        ):
            payload.extractall(folder, filter="data")
            Path(folder, "site").rename(site)
    return site


def main() -> None:
    version = ".".join(platform.python_version_tuple()[:2])
    found = f"Python {version} on {platform.system()} {platform.machine()}"
    if found != MADE_FOR:
        sys.exit(f"specdial: The bundle's wheels are for {MADE_FOR}, not {found}. Use that.")
    try:
        site = unpacked(Path(sys.argv[0]))
    except OSError as error:
        sys.exit(f"specdial: Cannot unpack: {error}. Set XDG_CACHE_HOME to a writable folder.")
    except (zipfile.BadZipFile, tarfile.TarError) as error:
        sys.exit(f"specdial: The archive is damaged ({error}). Copy it again.")
    paths = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONDONTWRITEBYTECODE": ""}
    variables["PYTHONSAFEPATH"] = "1"  # the current folder may hold another sglang or specdial
    variables["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(site / "bin")])
    command = [sys.executable, "-m", "specdial_dev.bundle.command", *sys.argv[1:]]
    os.execve(sys.executable, command, variables)


if __name__ == "__main__":
    main()
