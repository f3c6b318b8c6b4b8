"""The sequential part of rounding, written once and compiled for CPUs by Numba and for CUDA by Triton.

Rows are independent, so the code reads as if for one row, and each value of type `Lanes` holds 32 of them. It keeps to
what both compilers take: the primitives of `lanes`, `for` over a range, `if` on a scalar, and one `return` at the end.
"""
