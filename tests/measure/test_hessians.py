"""What regularizing is for, judged on data that the measured H did not see."""

from itertools import pairwise

import pytest
import tiny
import torch

from bitwright.backend.device import Backend
from bitwright.codecs.scalar import Scalar
from bitwright.measure import triangles
from bitwright.measure.hessians import Accumulator, InputSums, regularize, regularize_output
from bitwright.measure.triangles import add_gram, pack_triangle, unpack_triangles
from bitwright.recipe import Recipe, current_recipe, varied_recipe
from bitwright.solver.hessian import BlockLDL, OutputLDL, factor

COLUMNS = 128
MANY = torch.tensor([10**6])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def kind_of_text():
    """Return a matrix M. Inputs are z M for normal z, so their true H is Mᵀ M."""
    return torch.randn(COLUMNS, COLUMNS) * torch.logspace(0, -1.5, COLUMNS)[:, None]


def measured(M, tokens):
    x = torch.randn(tokens, COLUMNS) @ M
    return (x.T @ x)[None]


def normalized(H):
    return H / H.diagonal(dim1=-2, dim2=-1).mean()


def barely_damped(H):
    return normalized(H) + 1e-4 * torch.eye(COLUMNS)


def true_loss(H, M):
    """Return the error on inputs of the kind M, of a matrix that was rounded under H."""
    W = torch.randn(1, 256, COLUMNS, generator=torch.Generator().manual_seed(1))
    codec = Scalar(3, 32, torch.float32)
    quantized, _ = codec.search(W, codec.outer_scales(W), BlockLDL.of(H, codec.group))
    return float(((W - quantized.decode()) @ M.T).square().sum())


def off_diagonal_kept(regularized, H):
    mask = ~torch.eye(COLUMNS, dtype=torch.bool)
    return float(regularized[0][mask].norm() / normalized(H)[0][mask].norm())


def test_with_few_tokens_it_beats_both_the_measured_hessian_and_no_feedback():
    M = kind_of_text()
    H = measured(M, 64)
    ours = true_loss(regularize(H, torch.tensor([64])), M)
    assert ours < 0.8 * true_loss(barely_damped(H), M)
    assert ours < 0.9 * true_loss(torch.eye(COLUMNS)[None], M)


def test_stronger_shrinkage_loses_less_on_other_text_and_more_on_the_same():
    seen, other = kind_of_text(), kind_of_text()
    steps = [regularize(measured(seen, 8192), MANY, strength=strength) for strength in Recipe().strengths]
    assert all(later < earlier for earlier, later in pairwise(true_loss(H, other) for H in steps))
    assert all(later > earlier for earlier, later in pairwise(true_loss(H, seen) for H in steps))


def test_more_tokens_keep_more_of_the_off_diagonal_but_never_all():
    H = measured(kind_of_text(), 512)
    kept = [off_diagonal_kept(regularize(H, torch.tensor([tokens])), H) for tokens in (0, 256, 768, 10**9)]
    assert kept == sorted(kept) and kept[0] == 0 and kept[-1] == pytest.approx(1 / 1.1, abs=1e-4)


def test_errors_cancel_along_an_attention_sink():
    """Its input has a few massive channels. Shrinking toward the whole diagonal would treat them as independent."""
    sink = 3 * torch.randn(1, COLUMNS)
    sink[0, [3, 40, 41, 90]] *= 20
    M = torch.cat([torch.eye(COLUMNS), sink])
    H = (M.T @ M)[None]
    with varied_recipe(usual_quantile=1.0):
        without_the_cut = regularize(H, torch.tensor([512]))
    assert true_loss(regularize(H, torch.tensor([512])), M) < 0.8 * true_loss(without_the_cut, M)


def test_the_result_does_not_depend_on_the_scale_of_the_gradients():
    H = measured(kind_of_text(), 512)
    for scale in (1e-20, 1e20):
        torch.testing.assert_close(regularize(scale * H, torch.tensor([512])), regularize(H, torch.tensor([512])))


def test_channels_that_no_token_woke_leave_the_hessian_definite():
    x = torch.randn(16, COLUMNS) * (torch.arange(COLUMNS) < 4)
    assert not factor(regularize((x.T @ x)[None], MANY)).failed.any()


def test_a_matrix_that_saw_nothing_gets_the_identity_or_its_layers_hessian():
    nothing, no_tokens = torch.zeros(1, COLUMNS, COLUMNS), torch.tensor([0])
    torch.testing.assert_close(regularize(nothing, no_tokens)[0], 0.7 * torch.eye(COLUMNS))
    M = kind_of_text()
    pooled = measured(M, 4096)
    borrowed = regularize(nothing, no_tokens, pooled[0])
    assert off_diagonal_kept(borrowed, pooled) == pytest.approx(1 / 1.5, abs=1e-4)
    assert true_loss(borrowed, M) < 0.7 * true_loss(regularize(nothing, no_tokens), M)


def test_products_in_bfloat16_are_summed_in_float32():
    """A sum in bfloat16 would stop growing after 256 equal terms."""
    x, g = torch.randn(4, 32), torch.randn(4, 8)
    once, often = (Accumulator(8, 32, Backend().at(torch.bfloat16)) for _ in range(2))
    once.add(x, g)
    for _ in range(1024):
        often.add(x, g)
    expected, found = (unpack_triangles(sums.finish(sums.tokens)["hessian"][None]) for sums in (once, often))
    assert found.dtype == torch.float32
    assert tiny.distance(found, expected) < 1e-4


@pytest.mark.parametrize("integers", [False, True])
@pytest.mark.parametrize(("sink_input", "sink_gradient"), [(1, 1), (1, 30), (300, 1 / 300), (300, 1 / 10)])
def test_a_quarter_of_the_gradients_gives_the_hessian_of_them_all(sink_input, sink_gradient, integers):
    """An attention sink has huge gradients at the value projection, and a huge input at some down projections."""
    backend = Backend().at(torch.float32, integers=integers)
    x, g = torch.randn(8192, COLUMNS) @ kind_of_text(), torch.randn(8192, 64)
    x[::256] = sink_input * x[0].norm() * torch.eye(COLUMNS)[3]
    g[::256] = sink_gradient
    whole, sample = Accumulator(64, COLUMNS, backend), Accumulator(64, COLUMNS, backend, stands_for=4)
    rest = InputSums(COLUMNS, backend)
    whole.add(x, g)
    sample.add(x[:2048], g[:2048])
    rest.add(x[2048:])
    expected, found = whole.finish(8192), sample.finish(2048, rest.finish())
    H, ours = (unpack_triangles(sums["hessian"][None])[0] for sums in (expected, found))
    assert found["tokens"] == 8192
    assert abs(ours[3, 3] - H[3, 3]) < 0.03 * H.trace()
    assert tiny.distance(ours[4:, 4:], H[4:, 4:]) < 0.08
    assert float(ours.trace()) == pytest.approx(float(H.trace()), rel=0.05)


def test_an_expert_that_only_the_rest_reached_keeps_the_shape_of_its_inputs():
    x, rest = torch.randn(1024, COLUMNS) @ kind_of_text(), InputSums(COLUMNS, Backend())
    rest.add(x)
    sums = Accumulator(8, COLUMNS, Backend(), power=0.75, stands_for=4).finish(65_536, rest.finish())
    assert (
        tiny.distance(regularize(unpack_triangles(sums["hessian"][None]), MANY), regularize((x.T @ x)[None], MANY))
        < 0.02
    )


@pytest.mark.parametrize(("tokens", "columns"), [(40, 1), (40, 257), (1, 256), (17, 16), (40, 272), (33, 2576)])
def test_a_triangle_is_summed_packed_and_unpacked_at_any_width(tokens, columns):
    v = torch.randn(tokens, columns) * torch.logspace(-3, 3, columns)
    lower = torch.zeros(columns, columns)
    add_gram(lower, v.clone(), Backend().at(torch.float32, integers=True), may_round=True)
    sizes = v.norm(dim=0)
    assert ((unpack_triangles(pack_triangle(lower)[None])[0] - v.T @ v) / sizes / sizes[:, None]).abs().max() < 0.01


@pytest.mark.skipif(not Backend().has_integers(), reason="this processor has no integer matmul")
@pytest.mark.parametrize("has_dot_product", [False, True])
def test_both_integer_sums_are_close_even_where_every_code_is_the_largest(has_dot_product, monkeypatch):
    """Such codes would overflow the 16 bits in which AVX2 adds pairs of products."""
    monkeypatch.setattr(triangles, "has_integer_dot_product", lambda: has_dot_product)
    v = torch.randn(801, 784) * torch.logspace(-3, 3, 784)
    v[:, :8] = 1
    v[:, 8:16] = -1
    lower = torch.zeros(784, 784)
    add_gram(lower, v.clone(), Backend().at(torch.float32, integers=True), may_round=True)
    sizes = v.norm(dim=0)
    assert 1e-4 < ((lower - v.T @ v) / sizes / sizes[:, None]).tril().abs().max() < 0.01


@pytest.mark.parametrize(("head", "most"), [(64, 0.8), (512, 1.01)])
def test_an_output_hessian_keeps_more_of_the_correlations_within_heads(head, most):
    M = torch.block_diag(
        *(torch.randn(head, head) * torch.logspace(0, -1.5, head)[:, None] for _ in range(512 // head))
    )
    g = torch.randn(512, 512) @ M

    def unseen_loss(regularizing):
        G = regularizing((g.T @ g)[None], torch.tensor([len(g)]))
        assert torch.linalg.eigvalsh(G).min() > 0
        tile = OutputLDL.of(G)
        return (M[:, tile.order] @ (tile.feedback + torch.eye(512)).inverse()).square().sum()

    assert unseen_loss(regularize_output) < most * unseen_loss(regularize)


def test_a_varied_recipe_applies_only_inside_its_block():
    H = measured(kind_of_text(), 512)
    with pytest.raises(KeyboardInterrupt), varied_recipe(least_ratio=float("inf")):
        assert off_diagonal_kept(regularize(H, MANY), H) == 0
        raise KeyboardInterrupt
    assert current_recipe() == Recipe()
