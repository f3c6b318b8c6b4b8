"""Several sizes from one command, and files that say what they are."""

import re
import shlex
import shutil
import subprocess
from xml.etree import ElementTree

import gguf
import pytest
import tiny
from huggingface_hub import ModelCard
from running import Listener, cli, cli_json

import bitwright
from bitwright.codecs.scheme import Scheme
from bitwright.evaluate import comparison
from bitwright.evaluate.plain import Uniform
from bitwright.formats.gguf.container import open_either
from bitwright.pipeline import output
from bitwright.sizes import format_size
from bitwright.store import staging

QUICK = {"to": "gguf", "effort": "quick", "name": "T"}


@pytest.fixture(scope="module")
def source(dense, tmp_path_factory):
    folder = shutil.copytree(dense, tmp_path_factory.mktemp("ladder") / "Tiny chat")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 20, "top_p": "all"}')
    return folder


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.mark.families
def test_rungs_with_the_same_baseline_score_it_once(source, calibrated, out, monkeypatch):
    made, baseline = [], output._uniformly_rounded
    monkeypatch.setattr(output, "_plain_rounding", lambda *_: Uniform(Scheme(6, 32), 0))
    monkeypatch.setattr(output, "_uniformly_rounded", lambda *given: made.append(1) or baseline(*given))
    result = bitwright.quantize(source, out, to="gguf", bpw=[6.5, 7], **calibrated)
    first, second = (rung.comparison.artifacts[0] for rung in result.rungs)
    assert len(made) == 1 and first.plain_rounding.kl == second.plain_rounding.kl > 0 and first.kl != second.kl


def test_a_ladder_is_measured_once_and_each_rung_is_what_its_size_gives_alone(source, calibrated, out, monkeypatch):
    listener, traced, trace = Listener(), [], comparison.trace
    monkeypatch.setattr(comparison, "trace", lambda *given, **more: traced.append(1) or trace(*given, **more))
    options = {"to": "gguf", "base_model": "owner/Tiny", **calibrated}
    result = bitwright.quantize(source, out, like=["q8_0", "Q4_K"], bpw=7, reporter=listener, **options)
    names = ["Tiny-Q4_K_M.gguf", "Tiny-7bpw.gguf", "Tiny-Q8_0.gguf"]
    assert [rung.output for rung in result.rungs] == [out / name for name in names]
    assert sorted(file.name for file in out.glob("*.gguf")) == sorted(names)
    assert len(traced) == 1 and "Pricing" in listener.stages
    assert {stage for stage in listener.stages if listener.stages.count(stage) > 1} <= {
        *("Rounding", "Writing", "Comparing", "Checking saved work")
    }
    assert [path.name for path in out.parent.iterdir()] == ["out"] and not list(out.glob(".*"))

    alone = bitwright.quantize(source, out.parent / "alone", like=["Q4_K_M"], **options)
    assert not alone.rungs and (alone.output / "model.gguf").read_bytes() == (out / names[0]).read_bytes()
    assert alone.comparison.windows < result.rungs[0].comparison.windows
    assert f"in {format_size((out / names[0]).stat().st_size)}." in (alone.output / "README.md").read_text()
    assert bitwright.load_manifest(out / "bitwright/Tiny-7bpw") == result.rungs[1].manifest

    card = ModelCard.load(out / "README.md")
    assert (card.data.base_model, card.data.license) == ("owner/Tiny", "mit")
    for name, rung in zip(names, result.rungs, strict=True):
        row = next(line for line in card.text.splitlines() if f"(./{name})" in line)
        assert f"| {format_size((out / name).stat().st_size)} |" in row
        assert f"| {rung.comparison.artifacts[0].kl:.3g} |" in row
        assert (out / name).with_suffix(".Modelfile").read_text().startswith(f"FROM ./{name}\n")
    chart = ElementTree.parse(out / re.search(r"!\[.*\]\((.*)\)", card.text)[1])
    assert {"Q4_K_M", "7bpw", "Q8_0"} <= {text.text for text in chart.iterfind(".//{*}text")}
    words = shlex.split(re.search("    bitwright (quantize .*)", card.text)[1])
    assert " ".join(words).count("--like") == 2 and words[words.index("--bpw") + 1] == "7.0"
    assert not any(str(out.parent).encode() in content for content in contents(out).values())


@pytest.mark.families
def test_a_gguf_says_what_it_is(source, moe, out):
    bitwright.quantize(source, out, like="Q5_K_M", base_model="owner/Base", **QUICK)
    fields = {key: field.contents() for key, field in gguf.GGUFReader(out / "T-Q5_K_M.gguf").fields.items()}
    general = {key.removeprefix("general."): value for key, value in fields.items() if key.startswith("general.")}
    assert general["file_type"] == gguf.LlamaFileType.MOSTLY_Q5_K_M
    assert (general["name"], general["license"], general["base_model.count"]) == ("T", "mit", 1)
    assert general["base_model.0.repo_url"] == "https://huggingface.co/owner/Base"
    assert {k: v for k, v in general.items() if "sampling" in k} == {"sampling.temp": 0.5, "sampling.top_k": 20}
    assert general["size_label"] == f"{sum(t.numel() for t in tiny.tensors(source).values()) / 1000:.0f}K"
    for bits, expected in {"Q4_0": "MOSTLY_Q4_0", "8": "MOSTLY_Q8_0", "float": "ALL_F32"}.items():
        model = open_either(bitwright.quantize(moe, out.parent / bits, to="gguf", bits=bits, effort="quick").output)
        assert model.get("general.file_type") == gguf.LlamaFileType[expected]
        assert re.fullmatch(r"\d+K-A\d+K", model.get("general.size_label"))


def test_other_formats_get_a_folder_each(source, out):
    result = cli_json("quantize", source, "-o", out, "--bpw", 6, "--bpw", 4.5, "--effort", "quick")
    folders = [out / "Tiny-chat-4.5bpw", out / "Tiny-chat-6bpw"]
    assert [rung["output"] for rung in result["rungs"]] == list(map(str, folders))
    for folder, rung, most in zip(folders, result["rungs"], (4.5, 6), strict=True):
        assert rung["bytes"] == bitwright.inspect(folder).bytes and most - 0.2 < rung["bpw"] <= most
        assert rung["files"] == {"model.safetensors": (folder / "model.safetensors").stat().st_size}
        assert (folder / "tokenizer.json").exists() and (folder / "README.md").exists()
    assert (
        "finished already" in cli("quantize", source, "-o", out, "--bpw", 6, "--bpw", 4.5, "--effort", "quick").stderr
    )


class Stopper(Listener):
    def stage(self, title, total):
        if title == "Writing" and title in self.stages:
            raise KeyboardInterrupt
        return super().stage(title, total)


@pytest.mark.families
def test_a_ladder_resumes_by_rung_and_overwrites_nothing(source, moe, out):
    whole = contents(bitwright.quantize(source, out.parent / "whole", bpw=[6, 7], **QUICK).output)
    with pytest.raises(KeyboardInterrupt):
        bitwright.quantize(source, out, bpw=[6, 7], reporter=Stopper(), **QUICK)
    assert [file.name for file in out.glob("*.gguf")] == ["T-6bpw.gguf"]
    bitwright.quantize(source, out, bpw=[6, 7], reporter=(listener := Listener()), **QUICK)
    assert listener.stages.count("Writing") == 1 and contents(out) == whole

    (out / "README.md").write_text("mine")
    (out / "T-7bpw.gguf").unlink()
    assert len(bitwright.quantize(source, out, bpw=[7, 8], **QUICK).rungs) == 3
    (card,) = out.glob("README.md-*")
    assert (out / "README.md").read_text() == "mine" and all(f"T-{n}bpw.gguf" in card.read_text() for n in (6, 7, 8))
    assert (out / "T-7bpw.gguf").read_bytes() == whole["T-7bpw.gguf"]

    for name in ("T-8bpw.gguf", "T-9bpw.gguf"):
        (out / name).write_text("mine")
    before = contents(out)
    for model, change, said in (
        (source, {"bpw": [6, 8]}, "T-8bpw.gguf is not what"),
        (source, {"bpw": [6, 9]}, "T-9bpw.gguf is not what"),
        (source, {"seed": 1}, "another --seed"),
        (moe, {}, "another MODEL"),
        (source, {"bpw": None, "bits": 6}, "already exists"),
    ):
        with pytest.raises(bitwright.BitwrightError, match=said):
            bitwright.quantize(model, out, **QUICK | {"bpw": [6, 7]} | change)
    assert contents(out) == before


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--bpw 6 --bpw 1", "For 1bpw: A budget"),
        ("--like Q4_K_M --like Q9", "not one of llama.cpp's presets"),
        ("--bpw 6 --bpw 7 --bits 4", "exactly one way"),
        ("--bpw 6 --name ../x", "--name"),
        ("--bpw 6 --base-model Tiny", "not a Hub id"),
        ("--bpw 6 --split 1kB", "larger --split"),
        ("--bpw 6 --split 0", "larger --split"),
        ("--bpw 6 --split 1GB --to mlx", "--split divides"),
    ],
)
def test_bad_input_is_refused_before_the_work(source, out, arguments, said):
    result = cli("quantize", source, "-o", out, "--to", "gguf", *arguments.split(), code=2)
    assert said in " ".join(result.stderr.split()) and not list(out.parent.iterdir())


def test_the_disk_must_hold_every_rung(source, out, monkeypatch):
    room, usage = 4 * bitwright.plan(source, to="gguf", bpw=8, effort="quick").bytes, shutil.disk_usage(source)
    monkeypatch.setattr(staging.shutil, "disk_usage", lambda _: usage._replace(free=room))
    with pytest.raises(bitwright.BitwrightError, match="This job needs"):
        bitwright.quantize(source, out, bpw=[6, 7, 8], **QUICK)
    assert not list(out.parent.iterdir())
    assert bitwright.quantize(source, out, bpw=8, **QUICK).files.keys() == {"T-8bpw.gguf"}


def test_split_files_hold_the_same_model_within_the_limit(source, out, text, llama_cpp_on_path):
    whole = bitwright.quantize(source, out.parent / "whole", bpw=7, **QUICK)
    rung = bitwright.quantize(source, out, bpw=[7, 8], split="30kB", **QUICK).rungs[0]
    count = len(rung.files)
    assert list(rung.files) == [f"T-7bpw-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)] and count > 2
    assert all(file.stat().st_size <= 30_000 for file in out.glob("*.gguf"))
    in_parts, in_one = bitwright.compare(source, [rung.output, whole.output], windows=2).artifacts
    assert in_parts.kl == in_one.kl > 0
    assert bitwright.inspect(rung.output).roles == bitwright.inspect(whole.output).roles
    assert bitwright.audit(rung.output).passed

    def logits(file):  # from a file, since llama.cpp may exit before its last lines are logged
        saved, options = out.parent / f"{file.name}.logits", ["-c", "32", "--chunks", "2", "-t", "1"]
        command = ["llama-perplexity", "-m", file, "-f", text, *options, "--kl-divergence-base", saved]
        subprocess.run(command, capture_output=True, check=True)
        return saved.read_bytes()

    assert logits(rung.output) == logits(whole.output / "T-7bpw.gguf") != b""


@pytest.fixture(scope="module")
def begun(source, tmp_path_factory):
    """Its name starts as those of Bitwright's own records do."""
    folder = tmp_path_factory.mktemp("begun") / "ladder"
    bitwright.quantize(source, folder, like=["Q4_0", "Q8_0"], **QUICK | {"name": "bitwright_t"})
    return folder


@pytest.mark.families
def test_one_size_adds_a_rung(source, begun, out):
    shutil.copytree(begun, out)
    result = bitwright.quantize(source, out, like="Q5_0", **QUICK | {"name": "bitwright_t"})
    assert [rung.output for rung in result.rungs] == [out / f"bitwright_t-Q{bits}_0.gguf" for bits in (4, 5, 8)]
    assert all(rung.output.is_file() for rung in result.rungs) and "bitwright_t-Q8_0" in (out / "README.md").read_text()


@pytest.mark.families
@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("chat_template.jinja", "{{ messages[0].content }}"),
        ("generation_config.json", '{"eos_token_id": [1, 5]}'),
        ("README.md", "---\nlicense: other\n---\n"),
        ("LICENSE", "All rights reserved."),
    ],
)
def test_rungs_of_a_source_whose_small_files_changed_are_not_mixed(source, begun, out, tmp_path, file, text):
    shutil.copytree(begun, out)
    changed = shutil.copytree(source, tmp_path / source.name)
    (changed / file).write_text(text)
    with pytest.raises(bitwright.BitwrightError, match="another tokenizer, template, generation config or licence"):
        bitwright.quantize(changed, out, like="Q5_0", **QUICK | {"name": "bitwright_t"})
    assert contents(out) == contents(begun)
