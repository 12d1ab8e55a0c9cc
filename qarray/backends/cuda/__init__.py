"""The CUDA back end: our own kernels on CuPy arrays.

`kernels/` holds the device code, `compiler` turns it into cubins and `gpu` launches them. `plan`
works out geometry without touching a device. `codec`, `shuffled` and `matmul` launch each family
of kernels, and `backend` presents them to the front end. `devices` finds CuPy.
"""
