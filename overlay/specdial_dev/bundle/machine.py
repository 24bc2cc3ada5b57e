"""Checks, before anything slow starts, that this machine has what the bundle leaves out."""

import importlib.metadata
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from specdial.errors import SpecdialError

# What the bundle was rehearsed with, as in docs/tools.md.
REHEARSED = {"torch": "2.11.0", "triton": "3.6.0", "transformers": "5.17.0"}
TOOLKIT = Path("/usr/local/cuda")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def packages() -> str:
    """The versions that matter, for the report."""
    if missing := [name for name in REHEARSED if not _version(name)]:
        raise SpecdialError(
            f"{sys.executable} lacks {', '.join(missing)}. Run the archive with a Python that has "
            "torch, Triton and transformers."
        )
    parts = []
    for name, rehearsed in REHEARSED.items():
        version = str(_version(name))
        differs = version.partition("+")[0] != rehearsed
        parts.append(f"{name} {version}" + (f" (rehearsed with {rehearsed})" if differs else ""))
    return ", ".join(parts)


def find_compilers() -> None:
    """SGLang builds kernels as it starts."""
    # SGLang would take the folder above the PATH's nvcc, which is wrong for a link or a script.
    if (TOOLKIT / "bin" / "nvcc").exists():
        os.environ.setdefault("CUDA_HOME", str(TOOLKIT))
    home = os.environ.get("CUDA_HOME")
    tools = (f"{home}/bin/nvcc" if home else "nvcc", os.environ.get("CXX", "c++"))
    if missing := [name for name in tools if not shutil.which(name)]:
        raise SpecdialError(
            f"SGLang builds its kernels with {' and '.join(missing)}, which this machine lacks. "
            "Set CUDA_HOME to the CUDA toolkit's folder, and CXX to a C++ compiler."
        )


def find_triton_tools() -> None:
    """On a real GPU, Triton builds a C extension of Python to launch each kernel."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise SpecdialError(
            f"Triton builds its launchers with {' or '.join(compilers)}, which this machine "
            "lacks. Set CC to a C compiler."
        )
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    folders = filter(None, os.environ.get("CPATH", "").split(os.pathsep))
    if not (header.exists() or any(Path(folder, header.name).exists() for folder in folders)):
        raise SpecdialError(
            f"Triton builds its launchers with {header}, which this machine lacks. Install "
            "Python's headers (python3.12-dev), or set CPATH to a folder that has them."
        )
