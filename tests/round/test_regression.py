import pytest
import tiny
import torch
from running import block_model

from bitwright.backend.device import Backend
from bitwright.measure.hessians import Accumulator
from bitwright.round.correction import Products, Regression

CPU = torch.device("cpu")


def fitted(x, y):
    inputs, products = Accumulator(1, x.shape[1], Backend()), Products(x.shape[1], y.shape[1], CPU)
    inputs.add_vectors(x)
    for half in range(2):
        products.add(half, x[half::2], y[half::2])
    return Regression(inputs).fit(products)


@pytest.fixture
def data():
    torch.manual_seed(0)
    return torch.randn(1024, 160) * torch.linspace(0.5, 3, 160), torch.randn(64, 160), torch.randn(1024, 64)


def test_what_can_be_predicted_is(data):
    x, truth, _ = data
    assert tiny.distance(x @ fitted(x, x @ truth.T).T, x @ truth.T) < 0.3


def test_noise_is_left_alone(data):
    x, _, noise = data
    plain = torch.linalg.lstsq(x, noise).solution
    assert (x @ fitted(x, noise).T).norm() < 0.1 * (x @ plain).norm()


def test_a_faint_signal_is_found_where_plain_least_squares_does_harm(data):
    x, truth, noise = data
    truth = truth * 0.01
    y = x @ truth.T + noise
    ours, plain = (tiny.distance(x @ fit, x @ truth.T) for fit in (fitted(x, y).T, torch.linalg.lstsq(x, y).solution))
    assert ours < 0.95 < 1.2 < plain


@pytest.mark.parametrize("inputs", [0.0, float("inf")])
def test_dead_or_overflowing_inputs_shift_nothing(data, inputs):
    x, _, noise = data
    assert not fitted(x * inputs, noise).any()


@pytest.mark.parametrize(("family", "expected"), [("llama", 1.0), ("gemma3_text", None)])
def test_a_norm_behind_the_last_linear_is_noticed(source_of, family, expected):
    assert block_model(source_of(family)).graph.linears["model.layers.0.mlp.down_proj.weight"].gain == expected
