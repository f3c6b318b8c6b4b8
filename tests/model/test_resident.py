"""Generating from a copy in fewer bits."""

from itertools import product

import pytest
import tiny
import torch
from running import block_model, open_source

from bitwright.backend.matmul import has_integer_matmul
from bitwright.backend.precision import Precision
from bitwright.backend.resources import Resources
from bitwright.calibrate import sampling
from bitwright.model.run.generate import draw
from bitwright.model.run.lowbit import Codes, Floats, Integers
from bitwright.model.run.resident import Form, Holding, grouped_output, resident

#: Each with the most that it may move the logits.
HOLDINGS = {
    "float32": (Holding(Form.FLOAT32), 1e-5),
    "bfloat16": (Holding(Form.BFLOAT16), 0.03),
    "8 bits": (Holding(Form.CODES8), 0.03),
    "integers": (Holding(Form.INTEGERS), 0.1),
    "4 bits": (Holding(Form.CODES4), 0.4),
    "partly read": (Holding(Form.CODES8, 60_000), 0.03),
    "all read": (Holding(Form.CODES4, 0), 1e-5),
}


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *product(["llama", "granitemoe", "gpt_oss"], HOLDINGS),
        *product(["deepseek_v3", "qwen3_5_moe"], ["float32", "all read"]),
    ],
)
@torch.no_grad()
def test_each_form_gives_nearly_the_models_logits(source_of, family, name):
    if name == "integers" and not has_integer_matmul():
        pytest.skip("this processor has no integer matmul")
    model, (holding, most) = block_model(source_of(family)), HOLDINGS[name]
    expected = tiny.whole(source_of(family))(tiny.IDS).logits
    with resident(model, holding):
        found = model.module(input_ids=tiny.IDS, use_cache=False).logits
        held = [parameter for key, parameter in model.module.named_parameters() if key.endswith("o_proj.weight")]
    assert held and not any(any(parameter.stride()) for parameter in held)
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < most


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3", "llama4_text"])
@pytest.mark.parametrize("form", [Form.FLOAT32, Form.CODES4])
@torch.no_grad()
def test_experts_abreast_give_what_they_do_one_by_one(source_of, family, form):
    model, found = block_model(source_of(family)), []
    down = next(iter(model.experts.values())).stacks[1][0]
    model.backend.batches.elements = 4 * 3 * down.parameters // down.matrices  # runs of three, and a shorter one
    for abreast in (False, True):
        with resident(model, Holding(form), abreast=abreast):
            found += [model.module(input_ids=ids, use_cache=False).logits for ids in (tiny.IDS, tiny.IDS[:1, :1])]
    torch.testing.assert_close(found[2:], found[:2], atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not has_integer_matmul(), reason="this processor has no integer matmul")
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_grouped_experts_give_what_they_do_one_by_one(source_of, family):
    model = block_model(source_of(family))
    with resident(model, Holding(Form.INTEGERS)):
        model.module(input_ids=tiny.IDS[:, :9], use_cache=False)
        for experts in model.experts.values():
            route, (_, held) = experts.noted.route, experts.resident.args
            torch.testing.assert_close(grouped_output(experts, held, route), experts.output(held, route))


@pytest.mark.skipif(not has_integer_matmul(), reason="this processor has no integer matmul")
def test_an_input_that_was_overwritten_is_rounded_anew():
    matrix, x = Integers([torch.randn(48, 64)]), torch.randn(5, 64)
    before = matrix.linear(x)
    torch.testing.assert_close(matrix.linear(x.mul_(2)), 2 * before)


@pytest.mark.parametrize("bits", [4, 8])
def test_codes_miss_by_at_most_half_a_step(bits):
    W = torch.randn(70, 96, generator=torch.Generator().manual_seed(0))
    groups, held = W.view(70, 3, 32), Codes(W.split(32), bits, W.device, W.device)
    steps = (groups.amax(-1) - groups.amin(-1)) / (2**bits - 1)
    assert ((held.rows(slice(None)) - W).view_as(groups).abs().amax(-1) <= steps / 2 + 0.02).all()
    assert held.rows(torch.tensor([[69, 3]])).equal(held.rows(slice(None))[None, [69, 3]])


def test_a_tall_matrix_gives_the_same_products_and_gradients_in_pieces():
    W, x = torch.randn(20_001, 128), torch.randn(1, 3, 128, requires_grad=True)
    found, expected = Floats(W, Precision()).linear(x), x @ W.T
    gradients = [torch.autograd.grad(product, x, expected.detach())[0] for product in (found, expected)]
    assert tiny.distance(found, expected) < 1e-5 and tiny.distance(*gradients) < 1e-5


@pytest.mark.system
def test_the_form_follows_the_memory(glm):
    inventory, shape = open_source(glm).inventory, (1024, 256)

    def offered(spare, **more):
        return Resources().capacity()._replace(device="cuda", bfloat16=True, spare=int(spare), **more)

    forms = [sampling.holding_for(inventory, shape, offered(spare))[0].form for spare in (2e12, 1e12, 5e11)]
    assert forms == [Form.BFLOAT16, Form.CODES8, Form.CODES4]
    assert sampling.is_practical(inventory, shape, offered(6e10, host_spare=10**12), streamed=True)
    assert not sampling.is_practical(inventory, shape, offered(6e10, host_spare=10**11), streamed=False)


def test_tokens_are_drawn_in_proportion():
    p = torch.zeros(700)
    p[[0, 255, 256, 699]] = torch.tensor([1.0, 2, 3, 4])
    drawn = draw(p.expand(1000, -1), (torch.arange(1000) + 0.5) / 1000)
    assert torch.bincount(drawn).equal((100 * p).long())
