"""What compiled code needs when it runs: the hook, guards, caches, compilers, settings, logs."""
