import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from bitwright.model.run import attention
from bitwright.model.run.attention import LONGEST, MatmulAttention


def attend(heads, shared, length, width, **options):
    torch.manual_seed(0)
    inputs = [
        torch.randn(2, length, count, size).transpose(1, 2).requires_grad_()
        for count, size in ((heads, 16), (shared, 16), (shared, width))
    ]
    output = scaled_dot_product_attention(*inputs, enable_gqa=heads != shared, **options)
    return output, *torch.autograd.grad(output, inputs, torch.randn(output.shape))


@pytest.mark.parametrize("shape", [(4, 4, 128, 16), (6, 2, 300, 16), (3, 1, 5, 24)])
@pytest.mark.parametrize("scale", [None, 3.0])
def test_values_and_gradients_equal_torchs(shape, scale):
    with MatmulAttention():
        ours = attend(*shape, is_causal=True, scale=scale)
    assert "_Attention" in ours[0].grad_fn.name()
    torch.testing.assert_close(ours, attend(*shape, is_causal=True, scale=scale), atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("length", "options"), [(8, {}), (8, {"attn_mask": torch.eye(8).bool()}), (LONGEST + 1, {"is_causal": True})]
)
def test_all_else_is_left_to_torch(length, options):
    with MatmulAttention():
        ours = attend(2, 2, length, 16, **options)
    assert ours[0].equal(attend(2, 2, length, 16, **options)[0])


@pytest.mark.parametrize(("heads", "shared", "width"), [(4, 4, 8), (6, 2, 24)])
@pytest.mark.parametrize("mask", [None, torch.bool, torch.float32])
@torch.no_grad()
def test_a_long_window_is_taken_in_strips(heads, shared, width, mask, monkeypatch):
    torch.manual_seed(0)
    length, scores = LONGEST + 9, []
    inputs = [torch.randn(2, count, length, size) for count, size in ((heads, 16), (shared, 16), (shared, width))]
    options = {"enable_gqa": heads != shared, "scale": 0.4, "is_causal": mask is None}
    if mask:
        options["attn_mask"] = (torch.rand(1, heads, length, length) + torch.eye(length) > 0.5).to(mask)

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is scaled_dot_product_attention:
                scores.append(args[0].shape[:3].numel() * args[1].shape[2])
            return func(*args, **kwargs or {})

    monkeypatch.setattr(attention, "SCORES", 100_000)
    with Counting(), MatmulAttention():
        ours = scaled_dot_product_attention(*inputs, **options)
    assert max(scores) <= 100_000
    torch.testing.assert_close(ours, scaled_dot_product_attention(*inputs, **options))


@torch.no_grad()
def test_a_long_causal_window_holds_few_scores_on_a_cpu():
    query, key, value = (torch.randn(1, heads, 4 * LONGEST, 16) for heads in (6, 2, 2))
    with MatmulAttention(), torch.profiler.profile(profile_memory=True) as profile:
        scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    assert max(event.cpu_memory_usage for event in profile.events()) < 4 * (4 * LONGEST) ** 2


def test_keys_that_all_positions_share_are_not_copied():
    queries, keys = torch.randn(2, 50, 3, 8), torch.randn(2, 1, 8, 50)
    with MatmulAttention(), torch.profiler.profile(profile_memory=True) as profile:
        scores = torch.matmul(queries, keys)
    assert max(event.cpu_memory_usage for event in profile.events()) == scores.nbytes
    torch.testing.assert_close(scores, queries @ keys)
