"""A number type that the product lacks goes through its pricing, rounding and writing."""

import itertools
import math

import pytest
import tiny
import torch

import bitwright
from bitwright.codecs.codec import Codec
from bitwright.codecs.ggml import ggml_codec
from bitwright.codecs.scalar import Mxfp4, Scalar, Ternary
from bitwright.codecs.scheme import GGUF_TYPES
from bitwright.errors import BitwrightError
from bitwright.formats.cactus.layout import INTERLEAVED, TensorFileLayout
from bitwright.formats.cactus.tensor_file import CactusCodec
from bitwright.formats.mlx.format import Mlx
from bitwright.solver.grid import QuantizedTensor
from bitwright.solver.hessian import BlockLDL

PAIRS = tuple(itertools.product(torch.linspace(-1, 1, 24).tolist(), repeat=2))


class Pairs(Codec):
    """A 16-bit index for each two weights, and one scale for each `height` rows."""

    group = 32

    def __init__(self, height):
        self.height = height

    def nbytes(self, shape):
        return math.prod(shape) + 4 * math.prod(shape[:-1]) // self.height

    def outer_scales(self, W):
        return W.reshape(len(W), -1, self.height * W.shape[2]).abs().amax(-1, True).repeat_interleave(self.height, 1)

    def search(self, W, outer, ldl, descents=0, trials=0):
        codes = torch.cdist((W / outer).nan_to_num().reshape(-1, 2), W.new_tensor(PAIRS)).argmin(-1)
        rounded = QuantizedTensor(codes.to(torch.int16).view(*W.shape[:2], -1), outer, 0 * outer, PAIRS)
        return rounded, (W - rounded.decode()).square().sum(-1) * ldl.pivots.mean(-1, keepdim=True)

    def encode(self, rounded):
        return {"codes": rounded.codes, "scales": rounded.scales[..., :: self.height, 0]}


@pytest.mark.parametrize("height", [None, 16], ids=["tensor-wide", "blocks of rows"])
@pytest.mark.families
def test_a_vector_codebook_with_shared_scales(model, out, calibrated, monkeypatch, batches, height):
    def unreadable(*_):
        raise BitwrightError("No reader knows this type.")

    monkeypatch.setattr(Mlx, "codec", lambda _, weight, scheme: Pairs(height or weight.shape[-2]))
    monkeypatch.setattr("bitwright.pipeline.output.compare_output", unreadable)
    batches(elements=1000)  # so that a matrix is searched in several runs of rows
    result = bitwright.quantize(model, out, bits=4, **calibrated)
    written, source = tiny.tensors(out), tiny.tensors(model)
    assert result.plan.bytes == sum(tensor.nbytes for tensor in written.values())
    assert result.plan.predicted_loss > 0
    for module in ("model.embed_tokens", "model.layers.1.self_attn.o_proj"):
        W = source[f"{module}.weight"]
        blocks = W.view(len(W) // (height or len(W)), -1)
        assert written[f"{module}.scales"].equal(blocks.abs().amax(-1))
        pairs = torch.tensor(PAIRS)[written[f"{module}.weight"].view(torch.int16).long()]
        decoded = pairs.view(blocks.shape) * written[f"{module}.scales"][:, None]
        assert tiny.distance(decoded, blocks) < 0.2


@pytest.mark.parametrize(
    "codec",
    [
        Scalar(3, 64, torch.float32),
        Scalar(4, 128, torch.float16, zero_point=8),
        Ternary(2, 128, torch.float16),
        Mxfp4(),
        CactusCodec.of(TensorFileLayout("CQ3", (8, 256), 128, INTERLEAVED)),
        *(ggml_codec(scheme.name) for scheme in GGUF_TYPES),
    ],
)
def test_a_codec_knows_its_bytes(codec):
    W = torch.randn(1, 8, 256)
    rounded, _ = codec.search(W, codec.outer_scales(W), BlockLDL.diagonal(torch.ones(1, 256)))
    assert sum(part.nbytes for part in codec.encode(rounded[0]).values()) == codec.nbytes((8, 256))
