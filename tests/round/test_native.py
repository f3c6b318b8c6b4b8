"""The codecs of FP8, INT8 and FP4."""

import pytest
import torch

from bitwright.codecs.floats import E2M1, E4M3_ASCENDING, nearest_e2m1, nearest_e4m3
from bitwright.codecs.microscaled import Nvfp4
from bitwright.codecs.named import named_codec
from bitwright.codecs.scheme import NATIVE
from bitwright.solver.hessian import BlockLDL


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_small_floats_round_to_their_nearest_value():
    x = randn(4000) * randn(4000, seed=1).mul(4).exp()
    assert nearest_e4m3(x).equal(x.clamp(-448, 448).to(torch.float8_e4m3fn).float())
    levels = torch.tensor(E2M1)
    assert nearest_e2m1(x).equal(levels[(x.double()[:, None] - levels).abs().argmin(1)])


@pytest.mark.parametrize("scheme", NATIVE, ids=str)
def test_feedback_lowers_the_loss_and_what_is_found_can_be_stored(scheme):
    codec, W = named_codec(scheme, torch.bfloat16), 0.02 * randn(2, 200, 256)
    W[0, 3], W[1, 5, :32], W[1, 6] = 0, 1e-9, 0.01
    x = randn(2, 1000, 256, seed=1) @ (0.08 * randn(256, 256, seed=2) + torch.eye(256))
    H, losses = x.mT @ x, []
    for metric in (BlockLDL.diagonal(H.diagonal(dim1=1, dim2=2)), BlockLDL.of(H, codec.group)):
        rounded, reported = codec.search(W, codec.outer_scales(W), metric, descents=1, trials=16)
        E = W - rounded.decode()
        losses.append(float((E @ H * E).sum()))
        assert float(reported.sum()) == pytest.approx(losses[-1], rel=0.001 if metric.forward else 0.05)
        assert codec.holds(rounded) and not E[0, 3].any()
        assert sum(part.nbytes for part in codec.encode(rounded[0]).values()) == codec.nbytes((200, 256))
    assert losses[1] < 0.6 * losses[0]


@pytest.mark.parametrize("size", [1e-3, 1.0])
@pytest.mark.parametrize("has_global_scale", [True, False])
def test_nvfp4_scales_are_as_good_as_the_best_of_all_stored_values(size, has_global_scale):
    codec, W, weights = Nvfp4(has_global_scale=has_global_scale), size * randn(1, 512, 16), randn(1, 16, seed=1).exp()
    g = codec.outer_scales(W)
    rounded, loss = codec.search(W, g, BlockLDL.diagonal(weights))
    scales = torch.tensor([scale for scale in E4M3_ASCENDING if scale > 0])[:, None, None] / g
    best = ((W - nearest_e2m1(W / scales) * scales).square() * weights).sum(-1).amin(0)
    assert loss.sum() < 1.005 * best.sum()
    assert rounded.decode().bfloat16().float().equal(rounded.decode())
