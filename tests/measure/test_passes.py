"""Block-by-block statistics against one backward pass through the whole model."""

from unittest import mock

import pytest
import tiny
import torch
from running import block_model, logits

from bitwright.calibrate.windows import Windows
from bitwright.measure import block, measurements, passes
from bitwright.measure.head import sign_offsets, sign_table
from bitwright.model.run.blocks import BlockModel
from bitwright.progress import Reporter
from bitwright.recipe import Recipe, varied_recipe

WINDOWS = torch.randint(2, tiny.IMAGE, (40, 64), generator=torch.Generator().manual_seed(2))  # two chunks


def spell_out_experts(module, name, note):
    transposed, gated = getattr(module, "is_transposed", True), hasattr(module, "gate_up_proj")

    def project(kind, expert, x):
        matrix, bias = getattr(module, kind)[expert], getattr(module, f"{kind}_bias", None)
        y = x @ (matrix if transposed else matrix.T) + (0 if bias is None else bias[expert])
        return note((f"{name}.{kind}", expert), x, y)

    def forward(x, chosen, gates):
        total = torch.zeros_like(x)
        for expert in range(len(module.down_proj)):
            token, slot = (chosen == expert).nonzero().unbind(1)
            inner = project("gate_up_proj" if gated else "up_proj", expert, x[token])
            y = project("down_proj", expert, module._apply_gate(inner) if gated else module.act_fn(inner))
            if getattr(module, "has_post_expert_norm", False):
                y = module._apply_post_expert_norm(y, torch.full_like(token, expert))
            total = total.index_add(0, token, y * gates[token, slot, None])
        return total

    def forward_of_llama4(scaled):
        """Every expert is given every token, times a weight that is zero unless it was chosen."""
        outputs = []
        for expert, x in enumerate(scaled.chunk(len(module.down_proj))):
            (token,) = x.any(-1).nonzero().unbind(1)
            gate, up = project("gate_up_proj", expert, x[token]).chunk(2, -1)
            outputs.append(
                torch.zeros_like(x).index_add(0, token, project("down_proj", expert, module.act_fn(gate) * up))
            )
        return torch.cat(outputs)

    module.forward = forward if hasattr(module, "is_transposed") else forward_of_llama4


def inputs_and_gradients(folder, windows, **images):
    model, seen = tiny.whole(folder), {}

    def note(key, x, y):
        if isinstance(y, torch.Tensor) and y.requires_grad:
            y.retain_grad()
            seen[key] = x.detach(), y
        return y.clone() if isinstance(y, torch.Tensor) else y

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.register_forward_hook(lambda _, inputs, y, name=name: note((name, 0), inputs[0], y))
        elif name.endswith(".experts"):
            spell_out_experts(module, name, note)
    output = model(windows, **images).logits.flatten(0, 1)
    offsets = torch.cat([sign_offsets(5, window, windows.shape[1]) for window in range(len(windows))])
    signs = sign_table(5, tiny.VOCABULARY)[offsets[:, None] + torch.arange(tiny.VOCABULARY)]
    weights = output.detach().softmax(-1).sqrt() * signs * (windows != tiny.IMAGE).view(-1, 1)
    (weights * output.log_softmax(-1)).sum().backward()
    return {key: (x.flatten(0, -2), y.grad.flatten(0, -2)) for key, (x, y) in seen.items() if y.grad is not None}


def assert_statistics_equal(folder, work, windows, seen):
    ours, tokens = block_model(folder), windows.calibration.numel()
    # Rerouting is no gradient of the model.
    with mock.patch.object(block, "add_rerouting") as rerouting, varied_recipe(gradient_share=1.0):
        measured = passes.measure(ours, windows, 5, work, Reporter())
    routers = [experts.router for experts in ours.graph.experts.values() if "gemma4" not in ours.graph.model_type]
    assert sum(len(call.args[1]) == ours.inventory.experts for call in rerouting.call_args_list) == len(routers)

    def hessian(x, g, power=1):
        weights = g.square().sum(-1, keepdim=True) ** power
        return (x * weights).T @ x * g.square().sum() / weights.sum() / (2 * tokens)

    for input_group, weights in ours.inventory.input_groups().items():
        found, name = measured.load(input_group), weights[0].fills[0].removesuffix(".weight")
        if weights[0].is_table:
            g = seen[name, 0][1]
            as_head = (
                hessian(*seen["lm_head", 0]) if ours.inventory.tied and weights[0].name == ours.graph.embedding else 0
            )
            scale = getattr(ours.module.get_submodule(name), "scalar_embed_scale", 1)
            assert tiny.distance(found.H[0], scale**2 * g.T @ g / (2 * tokens) + as_head) < 1e-3
            continue
        for expert in range(weights[0].matrices):
            modules = [weight.fills[0].removesuffix(".weight") for weight in weights]
            members = [seen[name, expert]] if weights[0].stacked else [seen[module, 0] for module in modules]
            x, g = members[0][0], torch.cat([g for _, g in members], -1)
            if len(weights) == 2 and weights[0].row_step == 2:
                g = torch.cat([g[:, ::2], g[:, 1::2]], -1)
            assert found.tokens[expert] == len(x)
            shares = g.reshape(-1, found.shares.shape[1]).square().sum(0) / g.square().sum()
            if len(x):
                power = Recipe().expert_tempering if weights[0].stacked else 1
                assert tiny.distance(found.H[expert], hessian(x, g, power)) < 1e-3, input_group
                assert tiny.distance(found.shares[expert], shares) < 1e-3, input_group
        if (tiles := measured.output_hessians(weights[0])) and not weights[0].stacked:
            g = g.reshape(tokens, -1)
            unit = torch.nn.functional.normalize(g, dim=-1, eps=1e-3 * g.norm(dim=-1).median())
            assert tiny.distance(tiles[0].H[0], unit.T @ unit / (2 * tokens)) < 1e-2, input_group


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "glm_shared", "helium", *tiny.UNUSUAL])
def test_logits_and_statistics_equal_the_whole_models(source_of, family, tmp_path):
    folder, windows = source_of(family), WINDOWS[: 40 if family in ("granitemoe", "glm_shared") else 4]
    assert tiny.distance(logits(folder), tiny.whole(folder)(tiny.IDS).logits.detach()) < 1e-5
    assert_statistics_equal(folder, tmp_path, Windows(windows), inputs_and_gradients(folder, windows))


def test_rebuilt_hessians_equal_the_whole_models(moe, tmp_path, monkeypatch):
    monkeypatch.setattr(measurements, "KEPT_HESSIAN_BYTES", 0)
    assert_statistics_equal(moe, tmp_path, Windows(WINDOWS), inputs_and_gradients(moe, WINDOWS))
    assert not list(tmp_path.glob("*experts.down_proj.safetensors"))


def test_statistics_with_an_image_equal_the_whole_models(source_of, tmp_path):
    folder, (ids, images) = source_of("qwen3_vl_moe"), tiny.qwen_image()
    assert_statistics_equal(
        folder, tmp_path, Windows(ids, None, (images,)), inputs_and_gradients(folder, ids, **images)
    )


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "glm_shared", *tiny.UNUSUAL])
def test_the_rest_adds_its_inputs_at_the_samples_mean_weight(source_of, family, tmp_path):
    folder, ours = source_of(family), block_model(source_of(family))
    plainly = {"min_gradient_tokens": 1, "outlier_ratio": 1e30, "largest_input": 1e30, "expert_tempering": 0.0}
    with mock.patch.object(block, "add_rerouting"), varied_recipe(**plainly):
        measured = passes.measure(ours, Windows(WINDOWS[:8]), 5, tmp_path, Reporter())
    sample, rest = (inputs_and_gradients(folder, WINDOWS[some]) for some in ([2, 6], [0, 1, 3, 4, 5, 7]))

    for input_group, weights in ours.inventory.input_groups().items():
        if weights[0].is_table:
            continue
        found = measured.load(input_group)
        modules = list(dict.fromkeys(weight.fills[0].removesuffix(".weight") for weight in weights))
        for expert in range(weights[0].matrices):
            x, other = sample[modules[0], expert][0], rest[modules[0], expert][0]
            energy = sum(sample[module, expert][1].square().sum(-1, keepdim=True) for module in modules)
            assert found.tokens[expert] * len(x) % max(1, len(x) + len(other)) == 0, input_group
            if len(x) and len(other):
                H = (x * (energy.mean() if weights[0].stacked else energy)).T @ x
                H = H + other.T @ other * (H.trace() / len(x)) / other.square().sum(-1).mean()
                assert tiny.distance(found.H[expert], H / (2 * 8 * 64)) < 2e-3, input_group


def test_the_probes_covariance_is_the_hessian_of_the_kl():
    p, table = torch.tensor([0.7, 0.2, 0.07, 0.03]), sign_table(0, 4)
    v = p.sqrt() * table[sign_offsets(0, 0, 200_000)[:, None] + torch.arange(4)]
    g = v - p * v.sum(-1, keepdim=True)
    assert tiny.distance(g.T @ g / len(g), p.diag() - p.outer(p)) < 0.02


def test_only_one_block_is_ever_loaded(moe, out, calibrated, monkeypatch):
    import bitwright

    most, run = [], BlockModel.run

    def counting(self, layer, *rest):
        blocks = {name: p for name, p in self.module.named_parameters() if ".layers." in name}
        held = {int(name.split(".")[2]) for name, p in blocks.items() if any(p.stride())}
        most.append(held <= {layer})
        return run(self, layer, *rest)

    monkeypatch.setattr(BlockModel, "run", counting)
    bitwright.quantize(moe, out, bpw=6, **calibrated)
    assert most and all(most)


@pytest.mark.parametrize(
    ("least_sampled", "steps"), [*((2048, n) for n in range(1, 12)), *((64, n) for n in range(1, 19))]
)
def test_an_interrupted_pass_continues_to_the_same_bytes(moe, tmp_path, monkeypatch, recipe, least_sampled, steps):
    recipe(min_gradient_tokens=least_sampled)
    clean, broken = tmp_path / "clean", tmp_path / "broken"
    clean.mkdir(), broken.mkdir()
    passes.measure(block_model(moe), Windows(WINDOWS[:4]), 0, clean, Reporter())
    left, save = iter(range(steps - 1)), passes.Journal.save

    def failing(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        save(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(passes.Journal, "save", failing)
        passes.measure(block_model(moe), Windows(WINDOWS[:4]), 0, broken, Reporter())
    passes.measure(block_model(moe), Windows(WINDOWS[:4]), 0, broken, Reporter())
    assert {p.name: p.read_bytes() for p in broken.iterdir()} == {p.name: p.read_bytes() for p in clean.iterdir()}
