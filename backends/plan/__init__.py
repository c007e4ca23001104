"""Lowering and fusion: from a traced graph to kernels, for every renderer."""
