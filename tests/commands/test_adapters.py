"""Fine-tunes as people have them: LoRA adapters, loaded models, and text in a list."""

import json
import shutil

import peft
import pytest
import tiny
import torch
from running import Listener, cli, logits
from safetensors.torch import save_file
from transformers import AutoTokenizer

import bitwright
from bitwright.formats.read.model import open_source
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.loader import Weights
from bitwright.store.loaded import as_location

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "scaled": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 3}},
    ),
    "dora": ("llama", {"use_dora": True}),
    "tables": ("llama", {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
    "whole modules": ("qwen2", {"modules_to_save": ["lm_head", "input_layernorm"], "bias": "all"}),
    "tied": ("gemma3_text", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "vision": ("gemma3", {"target_modules": ["q_proj", "down_proj"]}),
    "experts": ("qwen3_moe", EXPERTS | {"alpha_pattern": {"experts.down_proj": 20}}),
    "fused experts": ("granitemoe", EXPERTS),
    "interleaved experts": ("gpt_oss", EXPERTS),
}


def tuned(source, **settings):
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings
    torch.manual_seed(3)
    model = peft.get_peft_model(tiny.whole(source), peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


@torch.no_grad()
def merged_logits(source, adapter):
    model = BlockModel(Weights(open_source(source, adapter)))
    stream = model.start(model.record(tiny.IDS))
    for layer in range(model.inventory.layers):
        model.advance(layer, stream)
    with model.loaded("head"):
        return model.head(model.leave(stream))[1]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def adapter(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters") / "tuned"
    tuned(dense).save_pretrained(folder)
    return folder


@pytest.mark.families
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_saved_or_loaded_adapter_gives_the_logits_of_peft(source_of, case, tmp_path, out):
    source = source_of(CASES[case][0])
    model = tuned(source, **CASES[case][1])
    expected = model(input_ids=tiny.IDS).logits.detach()
    model.save_pretrained(tmp_path / "adapter")
    assert tiny.distance(logits(source), expected) > 0.03
    assert tiny.distance(merged_logits(source, tmp_path / "adapter"), expected) < 1e-4
    bitwright.quantize(source, out, adapter=tmp_path / "adapter", bits=8, effort="quick")
    bitwright.quantize(model, tmp_path / "loaded", bits=8, effort="quick")
    assert logits(tmp_path / "loaded").equal(logits(out)) and model(input_ids=tiny.IDS).logits.equal(expected)


def test_an_adapter_is_found_beside_the_weights_or_finds_its_base(dense, adapter, tmp_path, out):
    beside = shutil.copytree(adapter, shutil.copytree(dense, tmp_path / "beside"), dirs_exist_ok=True)
    cli("quantize", dense, "--adapter", adapter, "-o", out, "--bits", 4, "--effort", "quick")
    for source in (beside, adapter):
        listener, output = Listener(), tmp_path / f"{source.name}-out"
        bitwright.quantize(source, output, bits=4, effort="quick", reporter=listener)
        assert weights(output) == weights(out) and "is merged" in listener.notices[0]
        assert not list(output.glob("adapter*"))
    assert "--adapter tuned" in (out / "README.md").read_text()
    with_it, without = (
        bitwright.compare(dense, out, adapter=given, windows=1).artifacts[0].kl for given in (adapter, None)
    )
    assert with_it < without


def test_an_adapters_own_template_is_published(dense, adapter, tmp_path, out):
    folder, tokenizer = shutil.copytree(adapter, tmp_path / "own"), AutoTokenizer.from_pretrained(dense)
    tokenizer.chat_template = "tuned: " + tiny.TEMPLATE
    tokenizer.save_pretrained(folder)
    bitwright.quantize(dense, out, adapter=folder, bits=4, effort="quick")
    assert AutoTokenizer.from_pretrained(out).chat_template.startswith("tuned: ")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "not a plain LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "had changed"),
        ({"base_model_name_or_path": "/nowhere"}, "give --adapter"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(adapter, tmp_path, out, settings, message):
    file = shutil.copytree(adapter, tmp_path / "own") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    assert message in " ".join(cli("quantize", file.parent, "-o", out, "--bits", 4, code=2).stderr.split())


def test_an_adapter_of_another_model_is_refused(adapter, source_of, out):
    with pytest.raises(bitwright.BitwrightError, match="model that it was trained on"):
        bitwright.quantize(source_of("qwen3"), out, adapter=adapter, bits=4)


def test_measurements_and_plans_belong_to_their_adapter(dense, adapter, tmp_path, out, calibrated):
    listener, work = Listener(), tmp_path / "work"
    bitwright.plan(dense, bpw=5, work_dir=work, **calibrated)
    plan = bitwright.plan(dense, adapter=adapter, bpw=5, work_dir=work, reporter=listener, **calibrated)
    assert "Measuring" in listener.stages
    with pytest.raises(bitwright.BitwrightError, match="--adapter"):
        bitwright.quantize(dense, out, plan=plan)


def test_a_merged_adapter_is_not_merged_twice(dense, adapter, tmp_path, out):
    model = tuned(dense)
    model.merge_adapter()
    bitwright.quantize(model, out, bits=8, effort="quick")
    assert tiny.distance(logits(out), merged_logits(dense, adapter)) < 0.03


@pytest.mark.families
def test_a_loaded_model_and_a_list_give_what_their_files_do(model, tmp_path, out):
    records = [tiny.words(400), [{"role": "user", "content": tiny.words(400, 1)}], tiny.words(400, 2)]
    lines = [{"text": one} if isinstance(one, str) else {"messages": one} for one in records]
    (tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, lines)))
    bitwright.quantize(model, tmp_path / "files", bpw=5, calibration=tmp_path / "text.jsonl", tokens=512)
    result = bitwright.quantize(tiny.whole(model), out, bpw=5, calibration=records, tokens=512)
    assert weights(out) == weights(tmp_path / "files") and (out / "tokenizer.json").exists()
    assert {path.name for path in tmp_path.iterdir()} == {"text.jsonl", "files", "out"}
    with pytest.raises(bitwright.BitwrightError, match="list of texts"):
        bitwright.quantize(model, tmp_path / "again", plan=result.plan)


def test_a_model_from_nowhere_takes_a_tokenizer(dense, out):
    model = tiny.whole(dense)
    model.name_or_path = ""
    with pytest.raises(bitwright.BitwrightError, match="no tokenizer"):
        bitwright.quantize(model, out, bits=4, tokens=64)
    assert bitwright.quantize(model, out, tokenizer=AutoTokenizer.from_pretrained(dense), bits=4, tokens=64).comparison


def changed(adapter, folder, change=None, **settings):
    """A copy of an adapter with other settings, after `change` has edited the dictionary of its tensors."""
    shutil.copytree(adapter, folder)
    tensors = tiny.tensors(adapter)
    if change:
        change(tensors)
    save_file(tensors, folder / "adapter_model.safetensors")
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def dropping(word):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if word in key]


def mapping(word, function):
    return lambda tensors: tensors.update({key: function(value) for key, value in tensors.items() if word in key})


FAULTS = {
    "no tensors": (dict.clear, {}, "has no tensors"),
    "ungathered": (mapping("lora", lambda value: value.new_zeros(0)), {}, "saved ungathered"),
    "untrained": (mapping("lora_B", torch.zeros_like), {}, "changes no weight"),
    "no scale": (None, {"lora_alpha": 0}, "changes no weight"),
    "half a pair": (dropping("lora_B"), {}, "lacks the factor B"),
    "a kind missing": (dropping("v_proj"), {}, "no factors for any v_proj"),
    "a head missing": (None, {"modules_to_save": ["lm_head"]}, "lacks lm_head"),
    "diverged": (mapping("lora_A", lambda value: value * torch.nan), {}, "NaN or infinity"),
    "integers": (mapping("lora_A", torch.Tensor.int), {}, "not as floats"),
    "no magnitudes": (None, {"use_dora": True}, "without DoRA's magnitudes"),
    "another rank": (None, {"r": 16}, "rank 4 .* says 16"),
    "null alpha": (None, {"lora_alpha": None}, "at lora_alpha"),
    "text alpha": (None, {"lora_alpha": "16"}, "at lora_alpha"),
    "endless alpha": (None, {"lora_alpha": 10**400}, "at lora_alpha"),
    "text switch": (None, {"use_rslora": "false"}, "at use_rslora"),
    "listed patterns": (None, {"alpha_pattern": ["q_proj"]}, "at alpha_pattern"),
    "null in patterns": (None, {"alpha_pattern": {"q_proj": None}}, "at alpha_pattern"),
    "glob": (None, {"alpha_pattern": {"*.q_proj": 2}}, "not a regular expression"),
    "backtracking": (None, {"rank_pattern": {r"(?:(?:.|.)|(?:.|.)){1,60}\d{5}": 2}}, "takes too long"),
    "counted repeats": (None, {"target_modules": "(.{9999}){9999}"}, "repeats more often"),
    "changed base": (None, {"init_lora_weights": "OLoRA"}, "had changed"),
    "classifier": (None, {"task_type": "SEQ_CLS"}, "sequence classifier"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_adapter_is_refused_from_its_own_files(dense, adapter, tmp_path, fault):
    change, settings, message = FAULTS[fault]
    with pytest.raises(bitwright.BitwrightError, match=message):
        assert open_source(dense, changed(adapter, tmp_path / "faulty", change, **settings)).entries


def test_an_adapter_that_is_cut_short_is_refused(dense, adapter, tmp_path):
    file = changed(adapter, tmp_path / "short") / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(bitwright.BitwrightError, match="cut short"):
        assert open_source(dense, file.parent).entries


def test_an_untrained_dora_with_copied_modules_changes_nothing(dense, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True, modules_to_save=["lm_head"])
    peft.get_peft_model(tiny.whole(dense), config).save_pretrained(tmp_path)
    with pytest.raises(bitwright.BitwrightError, match="changes no weight"):
        assert open_source(dense, tmp_path).entries


def test_layers_without_factors_are_named_unless_the_config_leaves_them_out(dense, adapter, tmp_path):
    pruned = changed(adapter, tmp_path / "pruned", dropping("layers.1."))
    assert "no factors for 2 of the 4 modules" in open_source(dense, pruned).notices[0]
    for index, settings in enumerate([{"layers_to_transform": 0}, {"exclude_modules": r".*\.1\..*"}]):
        assert open_source(dense, changed(pruned, tmp_path / str(index), **settings)).notices == ()


def test_a_merged_model_is_not_called_by_the_name_of_its_base(dense, adapter):
    assert open_source(dense, adapter).title == "dense with the adapter tuned merged in"
    assert open_source(dense, None).title == "dense"


def lora_layers(model):
    return [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]


def rescale(model):
    for index, layer in enumerate(lora_layers(model)):
        layer.set_scale("default", index / 3)


def add_another(model):
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    model.add_adapter("other", config)


def activate_both(model):
    add_another(model)
    model.base_model.set_adapter(["default", "other"])


def switch(model):
    add_another(model)
    model.set_adapter("other")


STATES = {
    "rescaled": ("llama", {}, rescale),
    "rescaled rsLoRA": ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}}, rescale),
    "rescaled DoRA": ("llama", {"use_dora": True}, rescale),
    "rescaled experts": ("qwen3_moe", EXPERTS, rescale),
    "config edited": ("llama", {}, lambda model: setattr(model.peft_config["default"], "lora_alpha", 99)),
    "one layer merged": ("llama", {}, lambda model: lora_layers(model)[0].merge()),
    "one layer disabled": ("llama", {}, lambda model: lora_layers(model)[0].enable_adapters(False)),
    "disabled": ("llama", {"modules_to_save": ["lm_head"]}, lambda model: model.base_model.disable_adapter_layers()),
    "merged beside a head": ("llama", {"modules_to_save": ["lm_head"]}, lambda model: model.merge_adapter()),
    "two active": ("llama", {}, activate_both),
    "switched": ("llama", {"modules_to_save": ["lm_head"]}, switch),
    "PiSSA": ("llama", {"init_lora_weights": "pissa"}, rescale),
}


@pytest.mark.families
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("state", STATES)
def test_a_loaded_model_is_saved_as_it_runs(source_of, state):
    family, settings, change = STATES[state]
    model = tuned(source_of(family), **settings)
    change(model)
    with as_location(model, None, None) as folder:
        assert tiny.distance(merged_logits(folder, None), model(input_ids=tiny.IDS).logits.detach()) < 1e-4


def test_a_loaded_model_keeps_its_licence(dense, tmp_path, out):
    source = shutil.copytree(dense, tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\nThe source's own words.\n")
    bitwright.quantize(tuned(source), out, bits=8, effort="quick")
    card = (out / "README.md").read_text()
    assert "license: cc-by-nc-4.0" in card and "own words" not in card
