"""The Python side of the C ABI in ``include/devabs/abi.h``."""
