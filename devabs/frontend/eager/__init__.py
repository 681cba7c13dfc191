"""The second tier: a graph of ATen operators, which runs on the device's own eager kernels."""
