"""Regenerate a release's series and fingerprints from an edited tree."""

import argparse
import contextlib
import difflib
from pathlib import Path

from specdial.catalog.supported import version_key
from specdial.errors import SpecdialError
from specdial.patching import diff
from specdial.patching.series import ROOT, Series, fingerprint
from specdial.patching.tree import Tree

# What tells one release from another: the scheduler, the workers and what they run on.
CORE = ("managers", "speculative", "model_executor", "mem_cache", "sampling")
NEW_PATCH = "Description: SAY WHAT THIS PATCH IS FOR\nFeature: core\nForwarded: no\n\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("release", help="for example 1.0.1")
    parser.add_argument("--pristine", type=Path, required=True, help="the release, unpacked")
    parser.add_argument("--edited", type=Path, required=True, help="a copy with every patch in it")
    parser.add_argument("--new", metavar="NAME.patch", help="takes files that no patch has yet")
    parser.add_argument("--patches", type=Path, default=ROOT, help="the folder of all series")


def run(args: argparse.Namespace) -> int:
    series = Series(args.patches.resolve() / f"sglang-{args.release}")
    if not series.folder.is_dir():
        raise SpecdialError(f"{series.folder} does not exist. Create it, with a `series` file.")
    pristine, edited = Tree.of_source(args.pristine), Tree.of_source(args.edited)
    patches = _patches(series, pristine, edited, args.new)
    lines, files = [], {"fingerprints": _fingerprints(pristine)}
    for name, text in patches.items():
        if lender := lender_of(series, name, text, pristine):
            lines.append(f"../{lender.parent.name}/{name}\n")
        else:
            lines.append(f"{name}\n")
            files[name] = text
    for file in series.folder.glob("*.patch"):
        if file.name not in files:
            file.unlink()
    for name, text in {**files, "series": "".join(lines)}.items():
        (series.folder / name).write_text(text, encoding="utf-8")
    print(f"Wrote {len(patches)} patches to {series.folder}.")
    return 0


def lender_of(series: Series, name: str, text: str, pristine: Tree) -> Path | None:
    """A file that makes the same edits here: the one that is borrowed now, or a later series'."""
    folders = sorted(series.folder.parent.glob("sglang-*"), key=lambda each: version_key(each.name))
    files = [folder / name for folder in reversed(folders[folders.index(series.folder) + 1 :])]
    if name in series.files and series.files[name].parent != series.folder:
        files.insert(0, series.files[name])
    wanted = diff.applied(text, pristine.read)
    for file in filter(Path.exists, files):
        with contextlib.suppress(diff.ConflictError):
            if diff.applied(series.text_of(file), pristine.read) == wanted:
                return file
    return None


def _patches(series: Series, pristine: Tree, edited: Tree, new: str | None) -> dict[str, str]:
    """A file belongs to one patch, which is how an edit finds its place in the series."""
    owners = {h.path: name for name, text in series.patches.items() for h in diff.parse(text)}
    headers = {name: text.partition("--- a/")[0] for name, text in series.patches.items()}
    bodies: dict[str, str] = {}
    for file in sorted(pristine.root.rglob("*.py")):
        path = file.relative_to(pristine.root).as_posix()
        old, changed = file.read_bytes(), edited.read(path)
        if changed is None or changed == old:
            continue
        name = owners.get(path, new)
        if name is None:
            raise SpecdialError(f"{path} is edited, but is in no patch. Pass --new NAME.patch.")
        bodies[name] = bodies.get(name, "") + _diff(path, old, changed)
    names = [name for name in {**headers, **bodies} if name in bodies]
    return {name: headers.get(name, NEW_PATCH) + bodies[name] for name in names}


def _diff(path: str, old: bytes, new: bytes) -> str:
    """With the least context that places every hunk, in both directions."""
    for context in range(1, 20):
        a, b = (content.decode().splitlines(keepends=True) for content in (old, new))
        text = "".join(
            difflib.unified_diff(a, b, f"a/sglang/{path}", f"b/sglang/{path}", n=context)
        )
        hunks = diff.parse(text)
        if all(
            hunk.fits(old) and not hunk.is_applied(old) and hunk.is_applied(new) for hunk in hunks
        ):
            break
    else:
        raise SpecdialError(f"An edit to {path} is inside repeated code. Move it.")
    for hunk in hunks:
        if not hunk.left_traces(new):
            raise SpecdialError(f"{path}, line {hunk.line}: add a comment that names specdial.")
    return text


def _fingerprints(tree: Tree) -> str:
    files = [file for name in CORE for file in (tree.root / "srt" / name).glob("*.py")]
    return "# Generated. The release's core files, by which a tree is recognised.\n" + "".join(
        f"{fingerprint(file.read_bytes())} {file.relative_to(tree.root).as_posix()}\n"
        for file in sorted([tree.root / "srt" / "server_args.py", *files])
        if file.stat().st_size
    )
