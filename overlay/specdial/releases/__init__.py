"""The code that hooks SGLang: one adapter for each generation of its workers.

An adapter is a package with the entry modules `cpu`, `launch`, `attach`, `sampling` and
`rehearsal`, and the drivers that the methods' records name. `common` has what they share.
"""

import importlib
from types import ModuleType

from specdial.catalog.supported import RELEASES


def load(release: str, part: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{RELEASES[release].adapter}.{part}")
