"""`--fit` assumes only what the runtime can do, and its command makes the runtime do that."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import gguf
import pytest
import tiny
import torch
from gguf_inputs import finish
from running import Listener, cli, cli_json

import bitwright
from bitwright.formats.gguf.runtime import add_letters
from bitwright.formats.mlx.format import Mlx

LLAMA_CLI = shutil.which("llama-cli", path=f"{Path(sys.prefix, 'llama/bin')}{os.pathsep}{os.environ['PATH']}")
LONG = {"dtype": torch.float16, "max_position_embeddings": 32768}
needs_llama_cpp = pytest.mark.skipif(not LLAMA_CLI, reason="llama.cpp is not installed")


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit") / "mistral"
    return tiny.make(folder, "mistral", head_dim=64, num_hidden_layers=6, sliding_window=None, **LONG)


def needed(plan):
    return plan.bytes + plan.memory.cache_bytes + plan.memory.buffer_bytes


def fitted(source, fit, context, to="mlx"):
    return bitwright.plan(source, to=to, fit=fit, context=context, effort="quick")


def least(source, context, to="mlx"):
    """The memory that a refusal asks for."""
    with pytest.raises(bitwright.BitwrightError, match="shorter --context") as caught:
        fitted(source, 1000, context, to)
    return re.search(r"or --fit (\S+B)", str(caught.value))[1]


def card_command(folder):
    return shlex.split(re.search(r"^    ((?:llama-cli|mlx_lm)\b.*)", (folder / "README.md").read_text(), re.M)[1])


def llama_cpp_buffers(folder):
    """Bytes of cache, and of other buffers, that it allocates. Left to itself, a random model writes no UTF-8."""
    more = ["-v", "-st", "-p", "Hi", "-n", "1", "-t", "1", "-dev", "none", "--grammar", 'root ::= "a"']
    done = subprocess.run(
        [LLAMA_CLI, *card_command(folder)[1:], *more], cwd=folder, input=b"", capture_output=True, check=True
    )
    log = (done.stdout + done.stderr).decode(errors="replace").rpartition("constructing llama_context")[2]
    assert "prompt cache is disabled" in log
    sizes = [re.findall(rf"{kind} buffer size = +([\d.]+) MiB", log) for kind in ("KV", "(?:compute|output)")]
    return [sum(map(float, found)) * 2**20 for found in sizes]


def mlx_buffers(model, plan, tokens):
    """The same, with the flags of the plan's command and a prompt of about so many tokens."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache

    generating = import_module("mlx_lm.generate")
    given = vars(generating.setup_arg_parser().parse_args(shlex.split(plan.memory.command)[1:]))
    flags = {name: given[name] for name in ("prefill_step_size", "kv_bits", "kv_group_size", "quantized_kv_start")}
    cache, before, prompt = make_prompt_cache(model), mx.get_active_memory(), mx.arange(tokens - 3) % 300
    mx.reset_peak_memory()
    list(generating.generate_step(prompt, model, max_tokens=2, prompt_cache=cache, **flags))
    held = sum(layer.nbytes for layer in cache)
    return held, mx.get_peak_memory() - before - held


def mlx_model(folder):
    from mlx_lm.utils import load_model

    return load_model(folder)[0]


@pytest.mark.system
@needs_llama_cpp
@pytest.mark.parametrize(("fit", "bits"), [("4GB", 16), ("90MB", 8), ("65MB", 4)])
def test_llama_cpp_allocates_what_the_plan_says(mistral, out, fit, bits):
    plan = bitwright.quantize(mistral, out, to="gguf", fit=fit, context=32000, effort="quick").plan
    cache, buffers = llama_cpp_buffers(out)
    assert {layer.bits for layer in plan.kv_cache.layers} == {bits} and needed(plan) <= plan.memory.fit_bytes
    assert cache == pytest.approx(plan.memory.cache_bytes, rel=1e-3)
    assert buffers <= plan.memory.buffer_bytes <= 3 * buffers


@pytest.mark.system
@needs_llama_cpp
def test_a_window_that_llama_cpp_keeps_is_counted(tmp_path, out):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    source = tiny.make(tmp_path / "source", "gemma3_text", head_dim=32, num_hidden_layers=6, layer_types=kinds, **LONG)
    writer, names = gguf.GGUFWriter(tmp_path / "float.gguf", "gemma3"), gguf.TensorNameMap(gguf.MODEL_ARCH.GEMMA3, 6)
    sizes = {"block_count": 6, "context_length": 32768, "embedding_length": 64, "feed_forward_length": 128}
    sizes |= {"head_count": 4, "head_count_kv": 2, "key_length": 32, "value_length": 32, "sliding_window": 8}
    for key, value in (sizes | {"layer_norm_rms_eps": 1e-6}).items():
        getattr(writer, f"add_{key}")(value)
    add_letters(writer, tiny.VOCABULARY)
    writer.add_chat_template("{% for m in messages %}{{ m.content }}{% endfor %}")
    for name, value in tiny.tensors(source).items():
        writer.add_tensor(names.get_name(name, (".weight",)), (value.float() + ("norm" in name)).numpy())
    finish(writer)
    memory = bitwright.quantize(
        source, out, to="gguf", fit="1GB", context=8192, metadata_from=tmp_path / "float.gguf", effort="quick"
    ).plan.memory
    cache, buffers = llama_cpp_buffers(out)
    assert cache == pytest.approx(memory.cache_bytes, rel=0.01) and buffers <= memory.buffer_bytes
    assert "--ctx-checkpoints 0" in memory.command


@pytest.mark.system
def test_mlx_lm_runs_the_cards_command_within_the_plan(tmp_path, out):
    """With many heads and a long prompt, the scores are most of the buffers."""
    source = tiny.make(tmp_path / "source", head_dim=32, num_attention_heads=8, **LONG)
    plan = bitwright.quantize(source, out, fit=least(source, 2048), context=2048, effort="quick").plan
    program, *flags = card_command(out)
    shown = subprocess.run([Path(sys.prefix, "bin", program), *flags, "-m", "2"], cwd=out, capture_output=True)
    assert b"Generation:" in shown.stdout, shown.stderr
    cache, buffers = mlx_buffers(mlx_model(out), plan, 2048)
    assert "--kv-bits" in flags and cache == plan.memory.cache_bytes
    assert buffers <= plan.memory.buffer_bytes <= 3 * buffers


WIDE = {"hidden_size": 128, "head_dim": 32}
QUANTIZED = ("mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "granitemoe")
QUANTIZED += ("olmoe", "glm4_moe", "lfm2", "lfm2_moe")


@pytest.mark.families
@pytest.mark.parametrize(
    ("family", "settings", "bits"),
    [
        *((family, WIDE | {"num_key_value_heads": 4}, 4) for family in QUANTIZED),
        ("llama", WIDE | {"dtype": torch.float32}, 4),
        ("llama", {"head_dim": 16}, 16),
        ("llama", WIDE | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}, 16),
        *((family, WIDE, 16) for family in ("gemma3_text", "gpt_oss")),
        ("deepseek_v3", {}, 16),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mlx_lm_can_hold_the_smallest_cache_that_is_offered(tmp_path, out, monkeypatch, family, settings, bits):
    """The cache of the whole context is extrapolated from two short prompts."""
    monkeypatch.setattr(Mlx, "runtimes", lambda _: [])
    source = tiny.make(tmp_path / "source", family, **LONG | settings)
    plan = fitted(source, least(source, 32768), 32768)
    assert plan.kv_cache.default_bits == bits
    rounded = bitwright.plan(source, bits=8, effort="quick")
    result = bitwright.quantize(source, out, plan=rounded.model_copy(update={"memory": plan.memory}))
    assert result.passed and result.comparison
    model = mlx_model(out)
    first, second = (mlx_buffers(model, plan, tokens)[0] for tokens in (256, 512))
    grown = first + 127 * (second - first)
    assert grown <= plan.memory.cache_bytes <= (2 if "layer_types" in settings else 1.01) * grown


@pytest.mark.parametrize("to", ["gguf", "mlx", "jang", "autoround", "compressed-tensors", "cactus"])
def test_the_cache_is_quantized_only_for_want_of_room(tmp_path, to):
    source = tiny.make(tmp_path / "source", head_dim=64, **LONG)
    roomy, tight = fitted(source, "4GB", 32768, to), fitted(source, least(source, 32768, to), 32768, to)
    assert roomy.kv_cache.default_bits == 16
    assert tight.kv_cache.default_bits == {"gguf": 4, "mlx": 4, "jang": 16, "cactus": 16}.get(to, 8)
    for plan in (roomy, tight):
        assert len({layer.bits for layer in plan.kv_cache.layers}) == 1
        assert plan.memory.buffer_bytes > 0 and needed(plan) <= plan.memory.fit_bytes


def test_the_weights_take_what_is_left(mistral):
    plan = fitted(mistral, least(mistral, 1024, "gguf"), 1024, "gguf")
    more = fitted(mistral, plan.memory.fit_bytes + 50_000, 1024, "gguf")
    assert more.bytes - plan.bytes == pytest.approx(50_000, rel=0.1)


def test_the_command_is_shown_wherever_the_figures_are(mistral, out):
    arguments = "--to", "gguf", "--fit", "90MB", "--context", 32768, "--effort", "quick"
    shown, result = cli("plan", mistral, *arguments).stdout, cli_json("quantize", mistral, "-o", out, *arguments)
    command = result["memory"]["command"]
    assert "-c 32768" in command and "-ctk q8_0 -ctv q8_0" in command
    for text in (shown, (out / "README.md").read_text(), (out / "bitwright_report.html").read_text()):
        assert command in " ".join(text.split()) and "only the measured KL includes" in " ".join(text.split())


def test_a_plan_that_counted_too_little_is_counted_again(mistral, tmp_path, out):
    """As release 0.3.0 stored it, but for a command that must not reach the card."""
    stored, listener = fitted(mistral, "4GB", 32768, "gguf").model_dump(mode="json"), Listener()
    stored["memory"] = {"fit_bytes": 10**7, "context": 32768, "cache_bytes": 200_000, "command": "other-program"}
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    result = bitwright.quantize(mistral, out, plan=tmp_path / "plan.json", reporter=listener)
    card = (out / "README.md").read_text()
    assert "does not fit in the 10" in listener.notices[0] and result.plan.memory.cache_bytes > 10**7
    assert "That does not fit." in card and "other-program" not in card
