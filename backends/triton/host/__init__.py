"""The host's side of a planned graph: a Python function, with loops that run natively."""
