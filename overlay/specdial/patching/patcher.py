"""Works out which series a tree needs, and what its files must become."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from specdial.catalog.supported import RELEASES
from specdial.errors import SpecdialError
from specdial.patching import diff, transaction
from specdial.patching.fit import Fit, nearest, summary
from specdial.patching.series import Series, for_release, shipped
from specdial.patching.symbols import Reader
from specdial.patching.tree import RECORD, Record, Tree


@dataclass(frozen=True)
class Plan:
    """The files that differ from what they should be. A content of None removes the file."""

    tree: Tree
    changes: dict[str, bytes | None]
    fit: Fit | None = None  # None for a revert

    @property
    def sources(self) -> list[str]:
        return [path for path in self.changes if path != RECORD]

    def carry_out(self, dry_run: bool = False) -> None:
        contents = {self.tree.root / path: content for path, content in self.changes.items()}
        transaction.require_writable(list(contents))
        if not dry_run:
            transaction.discard_staged(self.tree.root)
            transaction.commit(contents)


def unpatched(tree: Tree) -> dict[str, bytes]:
    """Every file that some series touches, as it is without specdial's lines."""
    record = tree.record()
    recorded = [h for patch in record.patches.values() for h in diff.parse(patch)] if record else []
    # The shipped hunks are tried as well: a patched checkout may be cloned without its record.
    # The longest go first, since one release's hunk can be a part of another's.
    others = dict.fromkeys(hunk for each in shipped() for hunk in (*each.hunks, *each.retired))
    hunks = [*recorded, *sorted(others, key=lambda hunk: -len(hunk.after))]
    files = {hunk.path: content for hunk in hunks if (content := tree.read(hunk.path)) is not None}
    hunks = [hunk for hunk in hunks if hunk.path in files]
    for hunk in hunks:
        files[hunk.path] = hunk.undo(files[hunk.path])
    for hunk in hunks:
        if hunk.left_traces(files[hunk.path]):
            raise SpecdialError(
                f"{tree.root / hunk.path}: specdial's lines near line {hunk.line} have been "
                "edited. Undo that edit, or restore the file (git checkout, or reinstall SGLang), "
                "and run the command again. Nothing was changed."
            )
    return files


def pristine_reader(tree: Tree) -> Reader:
    files = unpatched(tree)
    return lambda path: files.get(path) or tree.read(path)


def plan_apply(tree: Tree, allow_untested: bool = False) -> Plan:
    files, earlier = unpatched(tree), tree.record()
    fit = nearest(
        cache(lambda path: files.get(path) or tree.read(path)), earlier.survey if earlier else None
    )
    release = fit.series.release
    if fit.problems and fit.is_untested:
        raise SpecdialError(
            f"specdial cannot work on SGLang {tree.version} in {tree.root} "
            f"({summary(fit.problems)}).\n"
            f"Install {release}, the nearest release on which it does. Nothing was changed."
        )
    if fit.problems:
        raise SpecdialError(
            f"The patches for SGLang {release} do not fit {tree.root}:\n  "
            + "\n  ".join(fit.problems)
            + "\nUndo those edits (git stash) or reinstall SGLang, then run the command again. "
            "Nothing was changed."
        )
    if fit.is_untested and not allow_untested and _missing(fit, tree):
        raise SpecdialError(
            f"{tree.root} (version {tree.version}) is not a release that specdial supports: "
            f"{len(fit.differing)} of its core files differ from {release}, "
            f"{fit.differing[0]} among them.\nThe patches fit, so install {release}, or run "
            "`specdial apply-patches --allow-untested`. Nothing was changed."
        )
    record = Record(release, fit.is_untested, fit.patches, fit.conflicts, fit.survey)
    wanted = {**files, **fit.patched, RECORD: record.encode()}
    return Plan(tree, _changed(tree, wanted), fit)


def plan_revert(tree: Tree) -> Plan:
    return Plan(tree, _changed(tree, {**unpatched(tree), RECORD: None}))


def release_of(tree: Tree) -> str:
    """The one whose series a tree has, or would get."""
    record = tree.record()
    if record and record.release in RELEASES:
        return record.release
    return nearest(pristine_reader(tree)).series.release


def require_applied(tree: Tree, release: str) -> dict[str, str]:
    """Called at server start-up: SGLang may have been edited or pulled since it was patched.

    Returns why the tree lacks each feature that it does.
    """
    series, record = for_release(release), tree.record()
    fit = Fit.of(series, _without(series, tree), record.survey if record else None)
    left_out = (hunk for name in fit.conflicts for hunk in diff.parse(series.patches[name]))
    edited = [hunk for hunk in left_out if hunk.left_traces(tree.read(hunk.path) or b"")]
    problems = [f"{hunk.path} lacks a patch" for hunk in (*_missing(fit, tree), *edited)]
    if problems := list(dict.fromkeys(problems)) or fit.problems:
        if record and _hunks(record.patches) - set(series.hunks):
            problems = ["another version of specdial applied the patches"]
        raise SpecdialError(
            f"specdial will not run half-patched. In {tree.root}: {'; '.join(problems)}. "
            "Run `specdial apply-patches`."
        )
    return fit.lacking


def _without(series: Series, tree: Tree) -> Reader:
    @cache
    def read(path: str) -> bytes | None:
        content = tree.read(path)
        for hunk in series.hunks:
            if content and hunk.path == path:
                content = hunk.undo(content)
        return content

    return read


def _hunks(patches: dict[str, str]) -> set[diff.Hunk]:
    return {hunk for patch in patches.values() for hunk in diff.parse(patch)}


def _missing(fit: Fit, tree: Tree) -> list[diff.Hunk]:
    hunks = (hunk for patch in fit.patches.values() for hunk in diff.parse(patch))
    return [hunk for hunk in hunks if not hunk.is_applied(tree.read(hunk.path) or b"")]


def _changed(tree: Tree, wanted: Mapping[str, bytes | None]) -> dict[str, bytes | None]:
    return {path: content for path, content in wanted.items() if content != tree.read(path)}
