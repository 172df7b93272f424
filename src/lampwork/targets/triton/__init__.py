"""NVIDIA GPUs as a target. Triton compiles the kernels, in a process of its own, and nothing needs it afterwards."""
