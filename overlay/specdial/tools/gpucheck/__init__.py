"""A short check of a patched SGLang on the hardware that will serve it."""
