"""Runs the real policies against cost models of GPUs. Needs neither torch nor SGLang."""
