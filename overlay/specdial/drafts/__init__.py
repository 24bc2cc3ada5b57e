"""Checks, converts and measures EAGLE draft checkpoints. Only writing one imports torch."""
