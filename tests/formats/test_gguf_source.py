"""A GGUF in float or Q8_0 is a source like the checkpoint that it was made from."""

import shutil

import gguf
import pytest
import tiny
import torch
import yaml
from gguf_inputs import finish
from running import Listener, cli, logits
from serving import COMMIT, serve

import bitwright
from bitwright.formats.gguf.container import open_either
from bitwright.formats.gguf.convert.template import add_fields
from bitwright.formats.gguf.origin import model_name
from bitwright.formats.gguf.read import read_rows

QUICK = {"to": "gguf", "bits": "Q4_0", "effort": "quick"}


def stored(location):
    model = open_either(location)
    return {name: (tensor.kind, read_rows(model, name).numpy().tobytes()) for name, tensor in model.tensors.items()}


def front_of(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---")[1])


def as_another_tools(source, file, in_q8_0=False, **keys):
    """Write a checkpoint as a GGUF that has none of Bitwright's own keys, alone in its folder."""
    ours = open_either(bitwright.quantize(source, f"{file}.made", to="gguf", bits="float", effort="quick").output)
    writer = gguf.GGUFWriter(file, ours.architecture)
    add_fields(writer, {k: field for k, field in ours.fields.items() if not k.startswith(("general.", "bitwright."))})
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in ours.tensors.items():
        data = read_rows(ours, name).view(*tensor.shape[:-1], -1).numpy()
        kind = gguf.GGMLQuantizationType[tensor.kind]
        if in_q8_0 and len(tensor.shape) > 1:
            data = gguf.quantize(gguf.dequantize(data, kind), gguf.GGMLQuantizationType.Q8_0)
            kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    shutil.rmtree(f"{file}.made")
    return file


def write_projector(file, width=64):
    writer = gguf.GGUFWriter(file, "clip")
    writer.add_string("clip.projector_type", "gemma3")
    writer.add_uint32("clip.vision.projection_dim", width)
    writer.add_tensor("mm.input_projection.weight", torch.rand(width, 32).half().numpy())
    finish(writer)
    return file


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("halves") / "model", dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def file(halves, tmp_path_factory):
    keys = {
        "general.license": "mit",
        "general.author": "Someone",
        "general.sampling.temp": 0.5,
        "general.base_model.0.repo_url": "https://huggingface.co/maker/base",
        "general.source.url": "https://secret.example/model",
        "quantize.imatrix.file": "/home/secret/imatrix.dat",
    }
    return as_another_tools(halves, tmp_path_factory.mktemp("alone") / "Tuned-1B-BF16.gguf", **keys)


@pytest.fixture(scope="module")
def expected(halves, tmp_path_factory):
    return stored(bitwright.quantize(halves, tmp_path_factory.mktemp("expected") / "out", **QUICK).output)


@pytest.mark.parametrize(
    "family",
    [
        "granitemoe",
        pytest.param("qwen3", marks=pytest.mark.families),
        pytest.param("llama", marks=pytest.mark.families),
    ],
)
def test_a_calibrated_job_writes_the_tensors_that_the_checkpoint_gives(family, tmp_path, calibrated):
    source = tiny.make(tmp_path / "source", family, dtype=torch.bfloat16)
    (tmp_path / "alone").mkdir()
    file = as_another_tools(source, tmp_path / "alone/float.gguf")
    options = {"to": "gguf", "bpw": 6.5, **calibrated}
    first = bitwright.quantize(source, tmp_path / "first", **options)
    second = bitwright.quantize(file, tmp_path / "second", **options)
    assert stored(second.output) == stored(first.output)
    assert second.comparison.source == "float.gguf"
    assert {tensor.name for tensor in second.manifest.tensors} == open_either(file).tensors.keys()


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_moe_text", "gpt_oss", "deepseek_v3", "phi3"])
def test_a_family_that_goes_through_the_converter_loses_what_its_checkpoint_does(
    converter, family, tmp_path, calibrated
):
    # A GGUF can say only what llama.cpp assumes of Gemma.
    assumed = {"query_pre_attn_scalar": 16, "layer_types": ["sliding_attention"] * 2} if "gemma" in family else {}
    source = tiny.make(tmp_path / "source", family, **assumed)
    (tmp_path / "alone").mkdir()
    file = as_another_tools(source, tmp_path / "alone/float.gguf")
    options = {"to": "gguf", "bits": "Q4_0", **calibrated}
    first = bitwright.quantize(source, tmp_path / "first", **options)
    second = bitwright.quantize(file, tmp_path / "second", **options)
    kinds = [{name: kind for name, (kind, _) in stored(result.output).items()} for result in (first, second)]
    assert kinds[0] == kinds[1]
    assert second.comparison.artifacts[0].kl == pytest.approx(first.comparison.artifacts[0].kl, rel=0.15)


def test_the_output_keeps_the_metadata_and_the_vocabulary_but_nothing_private(file, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = bitwright.quantize(file, **QUICK)
    assert result.output.name == "Tuned-1B-gguf"
    assert stored(result.output) == expected
    ours = open_either(result.output).fields
    theirs = open_either(file).fields
    assert all(ours[key] == field for key, field in theirs.items() if "secret" not in str(field.value))
    assert not any(b"secret" in written.read_bytes() for written in result.output.iterdir())
    assert "temperature 0.5" in (result.output / "Modelfile").read_text()
    front = front_of(result.output)
    assert (front["license"], front["base_model"], front["base_model_relation"]) == ("mit", "maker/base", "finetune")


def test_a_split_file_is_streamed_from_a_url(halves, expected, tmp_path, out):
    split = bitwright.quantize(halves, tmp_path / "split", to="gguf", bits="float", effort="quick", split="100KB")
    assert len(split.model_files) > 2
    with serve(split.output) as server:
        result = bitwright.quantize(f"{server.url}/{split.model_files[0]}?download=true", out, **QUICK)
    assert stored(out) == expected
    assert result.manifest.source.sha256.keys() == {"config.json", *split.model_files}
    assert all(result.manifest.source.sha256.values())


def test_a_file_on_the_hub_is_planned_from_its_header_and_named_so_that_it_is_found_again(
    file, expected, hub, tmp_path, out
):
    repository = tmp_path / "repository"
    repository.mkdir()
    shutil.copy(file, repository)
    (repository / "README.md").write_text("---\nlicense: apache-2.0\nbase_model:\n- maker/tuned\n---\n")
    with hub(repository):
        bitwright.plan(f"owner/model/{file.name}", **QUICK)
        assert not list((tmp_path / "cache").rglob("*.gguf"))
        bitwright.quantize(f"owner/model/{file.name}@{COMMIT}", out, **QUICK)
    assert stored(out) == expected
    assert f"bitwright quantize owner/model/{file.name}@{COMMIT} " in (out / "README.md").read_text()
    front = front_of(out)
    assert (front["license"], front["base_model"], front["base_model_relation"]) == (
        "apache-2.0",
        "maker/tuned",
        "quantized",
    )


def test_another_format_has_the_values_and_the_dtype_that_the_checkpoint_gives(halves, file, tmp_path):
    first = bitwright.quantize(halves, tmp_path / "first", bits=4, effort="quick")
    second = bitwright.quantize(file, tmp_path / "second", bits=4, effort="quick")
    assert second.manifest.bytes == first.manifest.bytes
    assert torch.equal(logits(second.output), logits(first.output))


def test_q8_0_gets_a_notice_and_keeps_the_blocks_that_stay_in_that_type(halves, tmp_path, out):
    (tmp_path / "alone").mkdir()
    file = as_another_tools(halves, tmp_path / "alone/model-Q8_0.gguf", in_q8_0=True)
    heard = Listener()
    bitwright.quantize(file, out, **QUICK, pins=["*attn*=Q8_0"], reporter=heard)
    assert any("is in Q8_0" in notice for notice in heard.notices)
    assert "measured against that file" in (out / "README.md").read_text()
    before = stored(file)
    kept = {name: tensor for name, tensor in stored(out).items() if tensor[0] == "Q8_0"}
    assert len(kept) == 8
    assert all(tensor == before[name] for name, tensor in kept.items())


def test_a_smaller_type_and_an_unfinished_download_are_refused(halves, file, tmp_path, out):
    small = bitwright.quantize(halves, tmp_path / "small", **QUICK).output
    assert "BF16, F16, F32 or Q8_0" in " ".join(
        cli("quantize", small, "--to", "gguf", "-o", out, code=2).output.split()
    )
    (tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(bitwright.BitwrightError, match="cut short"):
        bitwright.quantize(tmp_path / "cut.gguf", out, **QUICK)


@pytest.mark.parametrize(
    ("name", "width", "is_shared", "is_taken"),
    [
        ("mmproj-F16.gguf", 64, False, True),
        ("mmproj-Tuned-1B-f16.gguf", 64, True, True),
        ("mmproj-F16.gguf", 64, True, False),
        ("mmproj-Other-f16.gguf", 64, False, False),
        ("mmproj-F16.gguf", 96, False, False),
    ],
)
def test_only_the_models_own_mmproj_is_kept(file, tmp_path, out, name, width, is_shared, is_taken):
    folder = shutil.copytree(file.parent, tmp_path / "models")
    projector = write_projector(folder / name, width)
    if is_shared:
        shutil.copy(file, folder / "Other-Q8_0.gguf")
    heard = Listener()
    result = bitwright.quantize(folder / file.name, out, **QUICK, reporter=heard)
    assert bool(result.projector) == is_taken
    assert any(name in notice for notice in heard.notices) != is_taken
    if is_taken:
        assert (out / "mmproj.gguf").read_bytes() == projector.read_bytes()
        assert "FROM ./mmproj.gguf" in (out / "Modelfile").read_text()
        assert front_of(out)["pipeline_tag"] == "image-text-to-text"


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("BF16/Qwen3-30B-A3B-BF16-00001-of-00002.gguf", "Qwen3-30B-A3B"),
        ("gemma-3-4b-it.f16.gguf", "gemma-3-4b-it"),
        ("Qwen3-8B-UD-Q8_K_XL.gguf", "Qwen3-8B"),
        ("Qwen3-VL-8B.mmproj-Q8_0.gguf", "Qwen3-VL-8B"),
        ("ggml-model-f16.gguf", ""),
        ("mmproj-model-f16.gguf", ""),
    ],
)
def test_a_files_name_gives_its_models(file, name):
    assert model_name(file) == name
