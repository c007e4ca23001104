"""What the engine does for tensors on the CPU, besides running kernels."""
