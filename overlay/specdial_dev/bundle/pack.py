"""Writes gpu-check, patched SGLang and the wheels that it needs into one archive.

On a GPU machine with no network, `python3 ARCHIVE` runs it. See docs/tools.md.
"""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipapp
from pathlib import Path

from specdial import version
from specdial.errors import SpecdialError
from specdial_dev.bundle import unpack

REPO = Path(__file__).resolve().parents[3]
REQUIREMENTS = REPO / "scripts" / "requirements" / "bundle.txt"
LARGEST_MIB = 45
# pip matches a platform's name exactly, so each glibc that a wheel may ask for is named.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 35))]
# Diffusion models, tests, and Rust extensions that SGLang does without when they are absent.
LEFT_OUT = ("sglang/multimodal_gen", "sglang/test", "sglang/srt/**/*.so")


def _run(what: str, *arguments: object) -> None:
    print(f"{what} ...", file=sys.stderr, flush=True)
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        tail = "\n".join(done.stdout.splitlines()[-15:])
        raise SpecdialError(f"{what} failed. Mend this, and run the command again:\n{tail}")


def _gather(site: Path) -> None:
    _run(
        "Fetching the wheels",
        *("pip", "install", "--no-deps", "--no-compile", "--only-binary", ":all:"),
        *("--python-version", "3.12", "--implementation", "cp"),
        *(f"--platform={name}" for name in PLATFORMS),
        *("--target", site, "--requirement", REQUIREMENTS),
    )
    _run("Patching SGLang", "specdial", "apply-patches", "--source", site)
    for path in [path for pattern in LEFT_OUT for path in site.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPO / "overlay", site, ignore=bytecode, dirs_exist_ok=True)
    shutil.copytree(REPO / "patches", site / "specdial" / "patches")
    _record_version(site)


def _record_version(site: Path) -> None:
    """As pip would, since the bundle has no commit to ask."""
    folder = site / f"specdial-{version.current()}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: specdial\nVersion: {version.current()}\n"
    )


def pack(archive: Path) -> float:
    """Returns its size in MiB."""
    if archive.is_dir():
        raise SpecdialError(f"{archive} is a folder. Name a file, such as specdial-gpu.pyz.")
    archive.parent.mkdir(parents=True, exist_ok=True)
    # Beside the archive, so that it appears whole or not at all, and a bad folder fails at once.
    with tempfile.TemporaryDirectory(prefix=".specdial-bundle-", dir=archive.parent) as folder:
        site, contents, written = (Path(folder, name) for name in ("site", "contents", "archive"))
        _gather(site)
        contents.mkdir()
        shutil.copy(unpack.__file__, contents / "__main__.py")
        print("Compressing ...", file=sys.stderr, flush=True)
        # A zip's own compression would not fit, and it would lose ninja's permission to run.
        with tarfile.open(contents / unpack.PAYLOAD, "w:xz", preset=2) as payload:
            payload.add(site, site.name)
        zipapp.create_archive(contents, written, "/usr/bin/env python3")
        size = written.stat().st_size / 2**20
        if size >= LARGEST_MIB:
            raise SpecdialError(
                f"The archive would be {size:.1f} MiB, and must stay under {LARGEST_MIB}. "
                f"Take something out of {REQUIREMENTS}."
            )
        written.replace(archive)
    return size


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-bundle", description=__doc__)
    default = REPO / "dist" / "specdial-gpu.pyz"
    parser.add_argument(
        "archive", nargs="?", type=Path, default=default, help=f"default: {default}"
    )
    archive = parser.parse_args().archive
    try:
        size = pack(archive)
    except SpecdialError as error:
        sys.exit(f"gpu-bundle: {error}")
    except OSError as error:
        sys.exit(f"gpu-bundle: Cannot write {archive}: {error.strerror}. Name another place.")
    except KeyboardInterrupt:
        sys.exit(130)
    print(f"Wrote {archive} ({size:.1f} MiB). On the GPU machine: python3 {archive.name}")


if __name__ == "__main__":
    main()
