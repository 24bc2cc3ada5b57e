"""Regenerates a series of patches from an edited SGLang."""
