"""Tell where a matrix's inputs overflow in llama.cpp, which holds some values in float16, with a limit of 65,504."""

import torch

_FLOAT16_MAX = torch.finfo(torch.float16).max
_INT8_MAX = 127

#: For these types it keeps the sum of each 32 inputs in float16, to apply the weights' offsets.
SUMMED_ON_EVERY_DEVICE = ("Q4_1", "Q5_1")
SUMMED_ON_CUDA = ("Q4_0", "Q5_0", "Q2_K", "Q4_K", "Q5_K", "IQ1_S")


def overflows(kind: str, peak: float, block_sum: float, *, on_cuda: bool = True) -> bool:
    """Tell whether a tensor of this ggml type gives NaN for inputs of this largest magnitude and block sum."""
    if kind in ("F32", "BF16"):
        return False
    if kind == "F16":
        return peak > _FLOAT16_MAX
    summed = SUMMED_ON_EVERY_DEVICE + (SUMMED_ON_CUDA if on_cuda else ())
    # The inputs of every quantized type are rounded to 8 bits, under a scale in float16.
    return peak / _INT8_MAX > _FLOAT16_MAX or (kind in summed and block_sum > _FLOAT16_MAX)
