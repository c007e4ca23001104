"""Turns a call of a Python function into a graph, the guards it relies on, and its exits."""
