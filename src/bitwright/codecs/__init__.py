"""The number types in which weights are stored: the size, the search, and the packed bytes of each.

scheme.py       the names of the types, such as `4/64` or `Q4_K`. It needs no torch
codec.py        the interface that every type implements
scalar.py       affine and symmetric integers, ternary weights and MXFP4
microscaled.py  NVFP4 and MXFP8
bytewide.py     FP8 and INT8
named.py        the codec for each type that several formats share
ggml.py         GGUF's scalar types
codebooks.py    GGUF's codebook types
activations.py  how runtimes round activations
recovery.py     finding the grid that weights are already on
floats.py       small floats, such as E2M1 and E4M3
packing.py      codes as streams of bits
"""
