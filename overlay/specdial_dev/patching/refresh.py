"""Regenerate a release's series, hook signatures and fingerprints from an edited tree."""

import argparse
import difflib
from pathlib import Path

from specdial.errors import SpecdialError
from specdial.patching import diff
from specdial.patching.patcher import pristine_reader
from specdial.patching.series import ROOT, Series, fingerprint
from specdial.patching.tree import Tree
from specdial_dev.patching import hook_list

# What tells one release from another: the scheduler, the workers and what they run on.
CORE = ("managers", "speculative", "model_executor", "mem_cache", "sampling")
NEW_PATCH = "Description: SAY WHAT THIS PATCH IS FOR\nForwarded: no\n\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("release", nargs="?", help="for example 1.0.1")
    parser.add_argument("--pristine", type=Path, help="the release, unpacked")
    parser.add_argument("--edited", type=Path, help="a copy with every patch in it")
    parser.add_argument("--new", metavar="NAME.patch", help="takes files that no patch has yet")
    parser.add_argument(
        "--hooks",
        type=Path,
        nargs="+",
        metavar="TREE",
        help="regenerate only `hooks`, for the release that each tree holds, patched or not",
    )
    parser.add_argument("--patches", type=Path, default=ROOT, help="the folder of all series")


def run(args: argparse.Namespace) -> int:
    if args.hooks:
        if args.release or args.pristine or args.edited or args.new:
            raise SpecdialError("--hooks takes only trees. Leave the release and the rest out.")
        for folder in args.hooks:
            _refresh_hooks(Tree.of_source(folder), args.patches)
        return 0
    if not (args.release and args.pristine and args.edited):
        raise SpecdialError("Give a release with --pristine and --edited, or give --hooks TREE.")
    series = Series(args.patches / f"sglang-{args.release}")
    if not series.folder.is_dir():
        raise SpecdialError(f"{series.folder} does not exist. Copy the nearest series there first.")
    pristine, edited = Tree.of_source(args.pristine), Tree.of_source(args.edited)
    patches = _patches(series, pristine, edited, args.new)
    files = {
        **patches,
        "series": "".join(f"{name}\n" for name in patches),
        "hooks": hook_list.generate(series, pristine.root, pristine.read),
        "fingerprints": _fingerprints(pristine),
    }
    for name in series.patches.keys() - patches.keys():
        (series.folder / name).unlink()
    for name, text in files.items():
        (series.folder / name).write_text(text, encoding="utf-8")
    print(f"Wrote {len(patches)} patches to {series.folder}.")
    return 0


def _refresh_hooks(tree: Tree, patches: Path) -> None:
    read = pristine_reader(tree)
    candidates = map(Series, sorted(patches.glob("sglang-*")))
    series = next((one for one in candidates if not one.differing_files(read)), None)
    if series is None:
        raise SpecdialError(f"{tree.root} is no release that has a series. Give an unedited one.")
    file = series.folder / "hooks"
    file.write_text(hook_list.generate(series, tree.root, read), encoding="utf-8")
    print(f"Wrote {file}.")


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
