"""The host function: a planned graph's control flow, scalars, memory and calls, written in C."""
