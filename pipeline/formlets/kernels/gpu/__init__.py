"""The dictionary scan on NVIDIA GPUs. CuPy is imported on demand."""
