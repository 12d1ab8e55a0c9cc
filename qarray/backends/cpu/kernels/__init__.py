"""The kernels, one family to a file."""
