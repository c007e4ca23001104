"""A differential fuzzer: random programs, run plain and compiled. Start at run.py."""
