"""The GPU backend: Triton kernels, launched through the CUDA driver."""
