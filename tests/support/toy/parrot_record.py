"""What specdial needs to know of a method from another package."""

from specdial.catalog import methods

PARROT = methods.Method(
    "PARROT",
    "Parrot",
    methods.TRIE,
    {"sglang_0_5_23": {"ParrotWorker": "parrot_driver:build"}},
    drafts_in_steps=False,
    has_lower_depths=False,
    decodes_off=False,
)
