"""The sequential part of GPTQ, written once and compiled for CPUs by Numba and for CUDA by Triton.

    scalar.py    the kernel for grids that give each weight a code
    codebook.py  the kernel for codebooks, whose codes stand for several weights
    lanes.py     the primitives that both are written in, as Numba's vector instructions
    cpu.py       the launcher for CPUs
    cuda.py      the same primitives for Triton, and the launcher for CUDA

Rows of a matrix are independent, so a kernel reads as if it were for one row, and each value of type `Lanes` holds
that value for 16 or 32 rows. A kernel keeps to what both compilers accept: the primitives of `lanes.py`, `for` over a
range, `if` on a scalar, named tuples that are built by position, and one `return` at the end of a function.
"""
