"""A GPU on the host: the real CuPy, launch code and kernels, with only CUDA itself stood in for.

`runtime` replaces the driver, `build` compiles the kernels' text for `machine.cpp`, and
`libraries` stands in for cuBLAS and CuPy's own kernels.
"""
