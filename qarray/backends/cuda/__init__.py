"""The CUDA back end: our own kernels on CuPy arrays.

`kernels/` holds the device code, `compiler` builds it and `gpu` launches it. `geometry` lays out
grids without touching a device. `codec`, `matvec`, `tensor_cores` and `stacks` launch each family
of kernels, and `matmul` chooses among the last three. `programs` records their launches, so that a
repeated call only patches addresses, and `backend` presents those to the front end.
"""
