"""GPTQ: tensors in, tensors out. Nothing here knows an architecture or a file format. Start with `gptq.py`.

gptq.py       the algorithm, and error feedback along rows
hessian.py    the LDL factors of a Hessian
grid.py       the scalar grids that GPTQ rounds to, and the quantized tensor that it returns
codebook.py   GPTQ for codes that stand for several weights
kernels/      the sequential inner loops, for CPUs and CUDA
basis.py      the rotated basis in which some formats store their weights
placement.py  whether a device can run the kernels
"""
