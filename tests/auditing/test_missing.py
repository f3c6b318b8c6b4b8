"""Weights that a checkpoint or a GGUF lacks."""

import shutil

import gguf
import pytest
import sparse
import tiny

import bitwright


def errors(location):
    return {f.code: f.tensors for f in bitwright.audit(location).findings if f.severity == "error"}


def headers_of(source, folder, lost=()):
    shutil.rmtree(folder, ignore_errors=True)
    kept = {name: ("I64" if "tid2eid" in name else "F32", tuple(t.shape)) for name, t in tiny.tensors(source).items()}
    return sparse.write(folder, tiny.config(source), {name: kept[name] for name in kept if name not in lost})


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.UNUSUAL, "glm_shared"])
def test_sound_models_lack_nothing(source_of, family):
    assert not errors(source_of(family))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3_text", "granitemoe", "mixtral", "qwen3_moe"])
def test_any_one_tensor_is_missed(source_of, family, out):
    source = source_of(family)
    for name in tiny.tensors(source):
        found = errors(headers_of(source, out, [name]))
        assert found, name
        assert "layers" not in name or "experts" in name or name.startswith(*found["tensor-missing"])


@pytest.mark.parametrize("part", ["q_proj", "v_proj", "o_proj", "gate_proj", "down_proj", "mlp", "self_attn"])
def test_a_matrix_that_every_layer_lacks(dense, out, part):
    lost = [name for name in tiny.tensors(dense) if part in name]
    assert [name.rpartition(".")[2] for name in errors(headers_of(dense, out, lost))["tensor-missing"]] == [part] * 2


def test_an_mlp_without_a_gate_is_sound_under_another_activation(dense, out):
    def ungate(tensors):
        for layer in range(2):
            del tensors[f"model.layers.{layer}.mlp.gate_proj.weight"]

    assert not errors(tiny.edited(dense, out, ungate, model_type="arcee", hidden_act="relu2"))


def test_a_part_of_any_name_that_many_layers_have(out):
    tensors = {f"layers.{n}.{part}": ("F32", (4,)) for n in range(8) for part in ("odd.gain", "odd.shift")}
    del tensors["layers.5.odd.gain"]
    assert errors(sparse.write(out, {}, tensors)) == {"tensor-missing": ["layers.5.odd.gain"]}


@pytest.mark.parametrize(("style", "leaf"), [("mlx", "weight"), ("gptq", "qweight"), ("compressed", "weight_packed")])
def test_scales_whose_codes_are_gone(out, style, leaf):
    config, tensors = sparse.quantized_moe(style)
    del tensors[f"model.layers.1.self_attn.o_proj.{leaf}"]
    assert "model.layers.1.self_attn.o_proj" in str(errors(sparse.write(out, config, tensors)))


def test_biases_that_an_exporter_added_to_packed_linears_are_not_missed_elsewhere(out):
    config, tensors = sparse.quantized_moe("auto-round")
    module = "model.layers.0.self_attn.o_proj"
    sparse.pack(tensors, module, "float")
    config["quantization_config"]["extra_config"][module] = {"bits": 16}
    assert not errors(sparse.write(out, config, tensors | {"model.layers.1.self_attn.o_proj.bias": ("F16", (256,))}))


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_shard_that_no_index_lists(out, number):
    sparse.write(out, *sparse.small_moe(), shards=3)
    (out / "model.safetensors.index.json").unlink()
    assert not errors(out)
    (out / (file := f"model-0000{number}-of-00003.safetensors")).unlink()
    assert errors(out) == {"shard-missing": [file]}


def test_any_one_tensor_of_a_gguf_is_missed(model, out, tmp_path):
    bitwright.quantize(model, out, to="gguf", bits="float", effort="quick")
    reader = gguf.GGUFReader(out / "model.gguf")
    assert not errors(out)
    for lost in reader.tensors:
        writer = gguf.GGUFWriter(tmp_path / "less.gguf", reader.fields["general.architecture"].contents())
        writer.add_block_count(2)
        for tensor in (tensor for tensor in reader.tensors if tensor is not lost):
            writer.add_tensor(tensor.name, tensor.data)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        found = errors(tmp_path / "less.gguf")
        # Without a head, llama.cpp ties it to the embedding, and the file cannot show that this is wrong.
        assert list(found) == ([] if lost.name == "output.weight" else ["tensor-missing"]), lost.name
