import pytest
import torch

from bitwright.measure.rerouting import add_rerouting
from bitwright.model.run.experts import Route


def routed(x, router, k):
    logits, chosen = (x @ router.T).topk(k)
    return Route(x, chosen, logits.softmax(-1))


def test_the_term_prices_the_swaps_that_noise_really_causes():
    torch.manual_seed(0)
    x, router, pulls = torch.randn(20_000, 64), torch.randn(32, 64) / 8, torch.randn(20_000, 32)
    route, noise = routed(x, router, 8), 0.04 * torch.randn_like(x)
    gradient = torch.zeros_like(x)
    add_rerouting(gradient, router, route, pulls.gather(1, route.chosen), 0)
    before, after = (
        torch.zeros_like(pulls).scatter(1, r.chosen, r.gates) for r in (route, routed(x + noise, router, 8))
    )
    swaps = (after - before) * ((before > 0) != (after > 0))
    assert (swaps > 0).sum() / len(x) == pytest.approx(0.25, abs=0.1)
    assert 0.5 < (gradient * noise).sum(-1).square().mean() / (swaps * pulls).sum(-1).square().mean() < 1


@pytest.mark.parametrize(("router", "k"), [(torch.zeros(4, 8), 2), (torch.eye(4, 8), 4)], ids=["tied", "all chosen"])
def test_a_router_without_a_margin_adds_nothing(router, k):
    x, gradient = torch.randn(10, 8), torch.zeros(10, 8)
    add_rerouting(gradient, router, routed(x, router, k), torch.ones(10, k), 0)
    assert not gradient.any()
