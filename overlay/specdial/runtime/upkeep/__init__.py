"""Keeps a draft's KV cache whole while the draft does not run."""
