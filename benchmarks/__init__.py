"""Benchmarks. docs/benchmarks.md gives the commands, the method and the figures."""
