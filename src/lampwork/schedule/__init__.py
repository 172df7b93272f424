"""From the IR to a schedule of kernels: rewrites, fusion and liveness. None of it knows the target but by its costs."""
