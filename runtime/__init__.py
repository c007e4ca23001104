"""What compiled code needs when it runs: the hook, guards, caches, compilers, settings, logs."""

VERSION = "0.1.0"
