"""A float GGUF gives its metadata, and never replaces what the source or the job has otherwise."""

import json

import gguf
import pytest
import tiny
import torch
from gguf_inputs import finish, write_float

import bitwright
from bitwright.formats.gguf.container import open_either
from bitwright.formats.gguf.convert.template import add_fields
from bitwright.formats.gguf.read import decode

QUICK = {"to": "gguf", "bits": "float", "effort": "quick"}
PRIVATE = {
    "general.name": "secret run",
    "general.source.url": "https://secret.example/model",
    "quantize.imatrix.file": "/home/secret/imatrix.dat",
    "llama.lora_base": "/home/secret/base",
    "notes": "secret",
}


@pytest.fixture(scope="module")
def donor(dense, tmp_path_factory):
    """The float file of `dense`, with a licence and keys that its maker would not publish."""
    folder = tmp_path_factory.mktemp("donor")
    model = open_either(bitwright.quantize(dense, folder / "float", **QUICK).output)
    writer = gguf.GGUFWriter(folder / "donor.gguf", "llama")
    add_fields(writer, {key: field for key, field in model.fields.items() if not key.startswith("general.")})
    for key, text in (PRIVATE | {"general.license": "mit"}).items():
        writer.add_string(key, text)
    for name, tensor in model.tensors.items():
        writer.add_tensor(name, decode(model, name).view(tensor.shape).numpy())
    finish(writer)
    return folder / "donor.gguf"


def double_final_norm(tensors):
    tensors["model.norm.weight"] *= 2


def test_a_fine_tune_keeps_its_norms_template_and_stops_and_gets_nothing_private(dense, donor, tmp_path, out):
    source = tiny.edited(dense, tmp_path / "source", double_final_norm)
    (source / "chat_template.jinja").write_text(template := "Be kind. " + tiny.TEMPLATE)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 7]}))
    bitwright.quantize(source, out, metadata_from=donor, **QUICK)
    model = open_either(out)
    assert torch.equal(decode(model, "output_norm.weight")[0], tiny.tensors(source)["model.norm.weight"])
    assert (model.get("tokenizer.chat_template"), model.get("tokenizer.ggml.eot_token_id")) == (template, 7)
    assert model.get("general.license") == "mit"
    assert not any(b"secret" in file.read_bytes() for file in out.iterdir())


def test_a_source_with_other_tokens_keeps_its_own(dense, donor, tmp_path, out):
    source = tiny.edited(dense, tmp_path / "source")
    tiny.save_tokenizer(source, seed=5)
    bitwright.quantize(source, out, metadata_from=donor, **QUICK)
    vocabulary = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = open_either(out).get("tokenizer.ggml.tokens")
    assert tokens != open_either(donor).get("tokenizer.ggml.tokens")
    assert all(tokens[index] == token for token, index in vocabulary.items())


@pytest.mark.parametrize(
    ("rope", "said"),
    [
        ({"rope_type": "default", "rope_theta": 500.0}, "freq_base is 37"),
        ({"rope_type": "linear", "rope_theta": 37.0, "factor": 4.0}, "lacks the source's linear"),
    ],
)
def test_a_donor_with_other_settings_is_refused(dense, donor, tmp_path, out, rope, said):
    source = tiny.edited(dense, tmp_path / "source", rope_parameters=rope)
    with pytest.raises(bitwright.BitwrightError, match=said):
        bitwright.quantize(source, out, metadata_from=donor, **QUICK)


def test_without_the_converter_a_norm_that_would_be_lost_is_refused(no_converter, source_of, tmp_path, out):
    base = source_of("gemma3_text")
    file = write_float(base, tmp_path / "float.gguf")
    tuned = tiny.edited(base, tmp_path / "source", double_final_norm)
    with pytest.raises(bitwright.BitwrightError, match=r"other values for model\.norm\.weight"):
        bitwright.quantize(tuned, out, metadata_from=file, **QUICK)
    with pytest.raises(bitwright.BitwrightError, match="--refit changes"):
        bitwright.quantize(base, out, to="gguf", bits=4, effort="max", refit="norms", metadata_from=file)
