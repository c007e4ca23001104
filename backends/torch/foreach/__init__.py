"""One kernel for a run of `torch._foreach_*` calls, as optimisers make. `runs.py` is the way in."""
