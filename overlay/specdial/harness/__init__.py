"""Starts and drives real SGLang servers: for the demo, the benchmarks and the tests."""
