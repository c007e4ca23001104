"""CUDA graphs for stretches of a graph of tensors. `program.py` is the way in."""
