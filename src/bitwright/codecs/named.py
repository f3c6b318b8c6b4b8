"""The codecs of the schemes that several formats share by name."""

import torch

from bitwright.codecs.bytewide import Fp8, Int8
from bitwright.codecs.codec import Codec
from bitwright.codecs.microscaled import Mxfp8, Nvfp4
from bitwright.codecs.scalar import Mxfp4
from bitwright.codecs.scheme import FP8, FP8_BLOCK, INT8, MXFP4, MXFP8, NVFP4, Scheme


def named_codec(scheme: Scheme, dtype: torch.dtype, *, global_scale: bool = True) -> Codec:
    """Return the codec of one of the `NATIVE` schemes. FP8 and INT8 store their scales in `dtype`."""
    return {
        FP8: Fp8(dtype),
        FP8_BLOCK: Fp8(dtype, FP8_BLOCK.group),
        INT8: Int8(dtype),
        NVFP4: Nvfp4(has_global_scale=global_scale),
        MXFP4: Mxfp4(),
        MXFP8: Mxfp8(),
    }[scheme]
