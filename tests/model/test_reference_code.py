"""Installed packages of kernels do not take over our models, and stay in use for a caller's own."""

import sys
from importlib import import_module

import pytest
import tiny
import torch
from transformers.integrations import hub_kernels

import bitwright
from bitwright.model.graph import reference_code
from bitwright.model.graph.meta_model import build_meta_model


class KernelCalledError(Exception):
    pass


def failing_kernel(*_, **__):
    raise KernelCalledError


def dispatcher_of(value):
    return reference_code._closure(type(value).forward)["func"] if isinstance(value, torch.nn.Module) else value


@pytest.fixture
def install_kernels(monkeypatch):
    """Decorate a family's functions again, as its import would have with a package that has each of them."""

    def install(family, *names):
        modeling = import_module(f"transformers.models.{family}.modeling_{family}")
        monkeypatch.setitem(sys.modules, "fast_kernels", sys.modules[__name__])
        decorate = hub_kernels.use_kernel_func_from_hub_with_fallback("failing_kernel", "fast_kernels")
        for name in names:
            monkeypatch.setattr(modeling, name, decorate(dispatcher_of(getattr(modeling, name)).__wrapped__))
        reference_code._replacement_for.cache_clear()

    yield install
    reference_code._replacement_for.cache_clear()


@pytest.mark.families
def test_commands_give_the_same_with_kernels_installed(source_of, install_kernels, tmp_path):
    source = source_of("lfm2")

    def results(folder):
        bitwright.quantize(source, folder, bits=8, tokens=16)
        score = bitwright.compare(source, folder, windows=1, length=16).artifacts[0]
        return (folder / "model.safetensors").read_bytes(), score.kl, bitwright.generate(folder, "ka", max_tokens=3)

    expected = results(tmp_path / "without")
    install_kernels("lfm2", "causal_conv1d_fn", "causal_conv1d_update")
    assert results(tmp_path / "with") == expected
    with pytest.raises(KernelCalledError):
        tiny.build("lfm2")(tiny.IDS)


@pytest.mark.parametrize(
    ("family", "function"), [("qwen3_5", "torch_chunk_gated_delta_rule"), ("nemotron_h", "mamba2_chunk_scan")]
)
def test_only_the_guarded_model_leaves_the_kernel_even_after_it_fails(family, function, install_kernels):
    guarded = tiny.build(family)
    expected = guarded(tiny.IDS).logits
    install_kernels(family, function)
    reference_code.use_reference_functions(guarded)
    assert guarded(tiny.IDS).logits.equal(expected)
    with pytest.raises(IndexError):
        guarded(tiny.IDS + 10**6)
    with pytest.raises(KernelCalledError):
        tiny.build(family)(tiny.IDS)


@pytest.mark.parametrize(
    ("stated", "used"), [("flash_attention_2", "sdpa"), ("someone/attention", "sdpa"), ("eager", "eager")]
)
def test_a_config_cannot_ask_for_an_attention_kernel(dense, stated, used):
    assert build_meta_model(tiny.config(dense) | {"attn_implementation": stated}).config._attn_implementation == used
