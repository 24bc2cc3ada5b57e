"""The code that hooks SGLang: one adapter for each generation of its workers.

`startup.py` builds a scheduler's switch from an adapter's parts, which `adapters.py` declares.
`common` has what the adapters share.
"""
