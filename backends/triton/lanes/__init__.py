"""Loops over scalars as kernels, with one pass of the loop in each lane."""
