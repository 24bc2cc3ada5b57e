"""How the SGLang beside specdial reads a draft."""

from dataclasses import replace

from specdial.catalog.loaders import PATCH, Loader
from specdial.catalog.supported import LOADERS
from specdial.errors import SpecdialError
from specdial.patching import diff, patcher
from specdial.patching.series import for_release
from specdial.patching.tree import Tree


def installed() -> Loader:
    """Of the SGLang that this Python would import, patched or not."""
    try:
        tree = Tree.of_python()
    except SpecdialError:
        raise SpecdialError(
            f"This Python has no SGLang. Run specdial beside it, or name one of "
            f"{', '.join(LOADERS)} with --release."
        ) from None
    series = for_release(patcher.release_of(tree))
    hunks = diff.parse(series.patches[PATCH])
    patched = all(hunk.is_applied(tree.read(hunk.path) or b"") for hunk in hunks)
    return replace(LOADERS[series.release], patched=patched)
