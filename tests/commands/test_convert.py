import pytest
import tiny
import torch
from loaders import mlx_logits
from running import Listener, cli, cli_json, logits
from transformers import AutoModelForCausalLM

import bitwright


@pytest.mark.families
@pytest.mark.parametrize("chain", [("autoround", "mlx"), ("autoround", "compressed-tensors", "jang", "autoround")])
def test_repacking_keeps_every_value(source_of, tmp_path, chain):
    folder = bitwright.quantize(source_of("qwen3_moe"), tmp_path / "0", to=chain[0], bits=4, tokens=256).output
    first = logits(folder)
    for step, to in enumerate(chain[1:], 1):
        folder = bitwright.convert(folder, tmp_path / str(step), to=to).output
        assert logits(folder).equal(first)
        assert "quantized" not in {tensor.action for tensor in bitwright.load_manifest(folder).tensors}
    assert chain[-1] != "mlx" or tiny.distance(mlx_logits(folder), first) < 1e-4


def test_scales_widen_rather_than_round(tmp_path, out):
    source = tiny.make(tmp_path / "source", dtype=torch.bfloat16)
    bitwright.quantize(source, tmp_path / "gptq", to="autoround", bits=4, effort="quick")
    listener = Listener()
    bitwright.convert(tmp_path / "gptq", out, to="mlx", reporter=listener)
    assert "float16" in listener.notices[0] and logits(out).equal(logits(tmp_path / "gptq"))


def test_set_rounds_only_what_is_still_float(dense, tmp_path, out):
    bitwright.quantize(dense, tmp_path / "gptq", to="autoround", bits=4, effort="quick")
    cli("convert", tmp_path / "gptq", "--to", "mlx", "-o", out, "--set", "*=8")
    rounded = {tensor.name for tensor in bitwright.load_manifest(out).tensors if tensor.action == "quantized"}
    assert rounded == {"model.embed_tokens.weight", "lm_head.weight"}


@pytest.mark.parametrize(
    ("family", "to"),
    [
        *((family, "mlx") for family in tiny.FAMILIES),
        ("lfm2_moe", "cactus"),
        ("olmoe", "autoround"),
        ("qwen3_5", "jang"),
    ],
)
def test_float_loads_in_transformers(source_of, family, to, tmp_path, out):
    bitwright.quantize(source_of(family), tmp_path / "packed", to=to, bits=4, effort="quick")
    assert cli_json("convert", tmp_path / "packed", "--to", "float", "-o", out)["bytes"]
    assert tiny.distance(tiny.whole(out)(tiny.IDS).logits.detach(), logits(tmp_path / "packed")) < 1e-5
    found = shapes(out)
    if family == "gemma3":
        del found["language_model.lm_head.weight"]  # MLX stores this family's tied table twice
    assert found == shapes(source_of(family))


def shapes(folder):
    """Gemma 3's tower is published under `vision_model`, which Transformers no longer saves."""
    stored = tiny.tensors(folder)
    return {name.replace("vision_tower.vision_model.", "vision_tower."): value.shape for name, value in stored.items()}


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl_moe"])
def test_a_model_without_its_towers_becomes_a_text_model(source_of, family, tmp_path, out):
    def drop_towers(stored):
        for name in [name for name in stored if "vis" in name or "projector" in name]:
            del stored[name]

    bitwright.convert(tiny.edited(source_of(family), tmp_path / "blind", drop_towers), out, to="float")
    assert_text_model(out, logits(source_of(family)), 1e-4)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2_moe"])
def test_a_gguf_is_decoded_to_the_published_text_model(converter, source_of, family, tmp_path, out):
    bitwright.quantize(source_of(family), tmp_path / "packed", to="gguf", bits="float", effort="quick")
    bitwright.convert(tmp_path / "packed/model.gguf", out, to="float")
    assert_text_model(out, logits(source_of(family)), 0.01)
    assert family == "qwen3_5" or shapes(out) == shapes(source_of(family))


def assert_text_model(folder, expected, tolerance):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert "vision_config" not in tiny.config(folder) and not any(report.values())
    assert tiny.distance(model(tiny.IDS).logits.detach(), expected) < tolerance


def test_what_would_be_rounded_again_is_refused(dense, tmp_path, out):
    bitwright.quantize(dense, tmp_path / "a", bits=4, effort="quick")
    bitwright.quantize(dense, tmp_path / "b", bits=4, pins=["*embed*=float", "lm_head=float"], effort="quick")
    assert "embedding in float" in cli("convert", tmp_path / "a", "--to", "autoround", "-o", out, code=2).stderr
    assert "a second time" in cli("convert", tmp_path / "b", "--to", "autoround", "-o", out, code=2).stderr
    assert "no quantized tensors" in cli("convert", dense, "--to", "mlx", "-o", out, code=2).stderr
    assert "bitwright convert" in cli("quantize", tmp_path / "a", "-o", out, "--bits", 3, code=2).stderr
    assert not out.exists()


@pytest.mark.families
def test_one_measurement_serves_every_format_and_one_table_ranks_them(dense, tmp_path, calibrated):
    formats, listener = ["mlx", "jang", "autoround", "compressed-tensors", "cactus"], Listener()
    for to in formats:
        bitwright.quantize(
            dense, tmp_path / to, to=to, bits=4, work_dir=tmp_path / "work", reporter=listener, **calibrated
        )
        assert cli("generate", tmp_path / to, "--prompt", "ka to", "--max-tokens", 4).stdout.strip()
    scores = bitwright.compare(dense, [tmp_path / to for to in formats]).artifacts
    assert listener.stages.count("Measuring") == 1 and all(0 < score.kl < 0.1 for score in scores)


@pytest.mark.parametrize("family", ["llama", "lfm2_moe", "qwen3_5"])
def test_generate_equals_transformers(source_of, family):
    from transformers import AutoTokenizer

    folder, pieces = source_of(family), []
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "ka"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = tiny.whole(folder).generate(**ids, max_new_tokens=8, do_sample=False)[0, ids.input_ids.shape[1] :]
    result = bitwright.generate(folder, "ka", max_tokens=8, on_text=pieces.append)
    assert result.text == "".join(pieces) == tokenizer.decode(answer, skip_special_tokens=True)


def test_a_float_member_of_a_fused_set_is_not_rounded_unasked(dense, tmp_path, out):
    def restore_v(stored):
        for name in [name for name in stored if ".0.self_attn.v_proj" in name]:
            del stored[name]
        stored[v] = tiny.tensors(dense)[v]

    v = "model.layers.0.self_attn.v_proj.weight"
    bitwright.quantize(dense, tmp_path / "gptq", to="autoround", bits=4, effort="quick")
    partly = tiny.edited(tmp_path / "gptq", tmp_path / "partly", restore_v)
    assert "only some are quantized" in cli("convert", partly, "--to", "compressed-tensors", "-o", out, code=2).stderr
