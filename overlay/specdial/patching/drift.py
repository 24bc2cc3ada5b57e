"""Report which features work on an SGLang version. Exits 0 only if it loses none."""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from specdial.catalog.features import CORE, FEATURES, table
from specdial.catalog.supported import feature_table
from specdial.errors import SpecdialError
from specdial.patching.fit import Fit, nearest
from specdial.patching.needs import REFUSED
from specdial.patching.patcher import pristine_reader
from specdial.patching.series import for_release
from specdial.patching.symbols import Reader
from specdial.patching.tree import Tree

HEADER = (
    "SGLang",
    "Series",
    "Core files changed",
    "Patch conflicts",
    "Unmet needs",
    "apply-patches",
)
FEATURE_HEADER = ("Features", "SGLang")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "versions",
        nargs="*",
        metavar="VERSION",
        help="a version on PyPI, a wheel or a source tree (default: the supported releases)",
    )
    parser.add_argument("--series", metavar="RELEASE", help="try this series, not the nearest")
    parser.add_argument("--table", action="store_true", help="print a Markdown row for each")


def run(args: argparse.Namespace) -> int:
    if not args.versions:
        print(markdown(FEATURE_HEADER, feature_table()))
        return 0
    series = args.series and for_release(args.series)
    fits = {}
    for version in args.versions:
        with tempfile.TemporaryDirectory() as folder:
            read = cache(_open(version, Path(folder)))
            fits[version] = Fit.of(series, read) if series else nearest(read)
        if not args.table:
            print(_details(version, fits[version]), flush=True)
    if args.table:
        print(markdown(HEADER, (_row(version, fit) for version, fit in fits.items())))
    if not all(fit.problems for fit in fits.values()):
        lacks = {
            version: FEATURES if fit.problems else fit.lacking for version, fit in fits.items()
        }
        print("\n" + markdown(FEATURE_HEADER, table(lacks)))
    return int(any(fit.problems or fit.lost for fit in fits.values()))


def _open(version: str, folder: Path) -> Reader:
    if Path(version).is_dir():
        return pristine_reader(Tree.of_source(Path(version)))
    try:
        wheel = zipfile.ZipFile(version if version.endswith(".whl") else _download(version, folder))
    except (OSError, zipfile.BadZipFile) as error:
        raise SpecdialError(f"Cannot read the wheel {version}: {error}.") from error
    names = set(wheel.namelist())
    return lambda path: wheel.read(f"sglang/{path}") if f"sglang/{path}" in names else None


def _download(version: str, folder: Path) -> Path:
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
    done = subprocess.run(
        [*command, "--dest", str(folder), f"sglang=={version}"], capture_output=True, text=True
    )
    if done.returncode:
        reason = done.stderr.strip().splitlines()[-1]
        raise SpecdialError(f"pip could not fetch SGLang {version} ({reason}). Check the version.")
    return next(folder.glob("*.whl"))


def _verdict(fit: Fit) -> str:
    if fit.problems:
        return "refused"
    return "with --allow-untested" if fit.is_untested else "supported"


def _row(version: str, fit: Fit) -> tuple[object, ...]:
    changed = f"{len(fit.differing)} of {len(fit.series.fingerprints)}"
    unmet = {problem for problems in fit.survey.unmet.values() for problem in problems}
    return version, fit.series.release, changed, len(fit.conflicts), len(unmet), _verdict(fit)


def _details(version: str, fit: Fit) -> str:
    lines = [f"{version}, against the series for {fit.series.release}: {_verdict(fit)}"]
    for feature in (CORE, REFUSED, *FEATURES):
        lines += [f"  {feature}: {problem}" for problem in fit.problems_of(feature)]
    return "\n".join(lines)


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
