"""Applies, verifies and reverts the patches.

Only the standard library is used, so that a bare clone can patch any interpreter's SGLang.
"""
