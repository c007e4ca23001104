"""NVIDIA GPUs through the CUDA driver alone: modules, launches, CUDA graphs and memory."""
