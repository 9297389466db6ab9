"""Read and write shapes and result tables."""
