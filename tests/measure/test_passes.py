"""Block-by-block statistics against one backward pass through the whole model."""

import pytest
import tiny
import torch
from running import block_model, logits

from bitwright.measure import passes
from bitwright.measure.tables import draw, label_draws
from bitwright.progress import Reporter
from bitwright.runner.model import BlockModel

WINDOWS = torch.randint(tiny.VOCABULARY, (40, 64), generator=torch.Generator().manual_seed(2))  # two chunks


def spell_out_experts(module, name, note):
    def forward(x, chosen, gates):
        total = torch.zeros_like(x)
        for expert in range(len(module.down_proj)):
            token, slot = (chosen == expert).nonzero().unbind(1)
            inner = note((f"{name}.gate_up_proj", expert), x[token], x[token] @ module.gate_up_proj[expert].T)
            h = torch.nn.functional.silu(inner.chunk(2, -1)[0]) * inner.chunk(2, -1)[1]
            y = note((f"{name}.down_proj", expert), h, h @ module.down_proj[expert].T)
            total = total.index_add(0, token, y * gates[token, slot, None])
        return total

    module.forward = forward


def inputs_and_gradients(folder):
    model, seen = tiny.whole(folder), {}

    def note(key, x, y):
        y.retain_grad()
        seen[key] = x.detach(), y
        return y

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.register_forward_hook(lambda _, inputs, y, name=name: note((name, 0), inputs[0], y))
        elif name.endswith(".experts"):
            spell_out_experts(module, name, note)
    output = model(WINDOWS).logits.flatten(0, 1)
    uniform = torch.cat([label_draws(5, window, WINDOWS.shape[1]) for window in range(len(WINDOWS))])
    labels = draw(output.detach().softmax(-1), uniform)[:, 0]
    torch.nn.functional.cross_entropy(output, labels, reduction="sum").backward()
    return {key: (x.flatten(0, -2), y.grad.flatten(0, -2)) for key, (x, y) in seen.items()}


def hessian(x, g):
    return (x * g.square().sum(-1, keepdim=True)).T @ x / (2 * WINDOWS.numel())


def test_logits_equal_the_whole_models(model):
    assert tiny.distance(logits(model), tiny.whole(model)(tiny.IDS).logits.detach()) < 1e-5


def test_statistics_equal_the_whole_models(model, tmp_path):
    ours, seen = block_model(model), inputs_and_gradients(model)
    measurements = passes.measure(ours, WINDOWS, 5, tmp_path, Reporter())
    for site, weights in ours.inventory.sites().items():
        found = measurements.load(site)
        if site == "model.embed_tokens":
            g = seen[site, 0][1]
            as_head = hessian(*seen["lm_head", 0]) if ours.inventory.tied else 0
            assert tiny.distance(found.H[0], g.T @ g / (2 * WINDOWS.numel()) + as_head) < 0.01
            continue
        for expert in range(weights[0].matrices):
            members = [seen[site, expert]] if weights[0].stacked else [seen[w.module, 0] for w in weights]
            x, g = members[0][0], torch.cat([g for _, g in members], -1)
            assert found.tokens[expert] == len(x)
            assert tiny.distance(found.H[expert], hessian(x, g)) < 0.01, site
            assert tiny.distance(found.shares[expert], g.square().sum(0) / g.square().sum()) < 0.01, site


def test_only_one_block_is_ever_loaded(moe, out, calibrated, monkeypatch):
    import bitwright

    most, run_block = [], BlockModel.run_block

    def counting(self, layer, hidden):
        held = {name.split(".")[2] for name, p in self.module.named_parameters() if not p.is_meta}
        most.append(held == {str(layer)})
        return run_block(self, layer, hidden)

    monkeypatch.setattr(BlockModel, "run_block", counting)
    bitwright.quantize(moe, out, bpw=6, **calibrated)
    assert most and all(most)


@pytest.mark.parametrize("steps", range(1, 7))
def test_an_interrupted_pass_continues_to_the_same_bytes(moe, tmp_path, monkeypatch, steps):
    clean, broken = tmp_path / "clean", tmp_path / "broken"
    clean.mkdir(), broken.mkdir()
    passes.measure(block_model(moe), WINDOWS[:4], 0, clean, Reporter())
    left, save = iter(range(steps - 1)), passes.save_atomically

    def failing(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        save(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(passes, "save_atomically", failing)
        passes.measure(block_model(moe), WINDOWS[:4], 0, broken, Reporter())
    passes.measure(block_model(moe), WINDOWS[:4], 0, broken, Reporter())
    assert {p.name: p.read_bytes() for p in broken.iterdir()} == {p.name: p.read_bytes() for p in clean.iterdir()}
