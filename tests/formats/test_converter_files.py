"""Fetching llama.cpp's converter, from an index on loopback, and running it without a checkpoint's code."""

import hashlib
import io
import json
import os
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import tiny
import torch
from running import cli
from serving import serve
from transformers import AutoTokenizer

import bitwright
from bitwright.formats.gguf import checkout
from bitwright.formats.gguf.convert.run import ConverterError, imported

FILES = ["conversion/base.py", "gguf-py/gguf/__init__.py"]


def archive_of(names):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(f"package/vendor/llama.cpp/{name}"), io.BytesIO())
    return data.getvalue()


@pytest.fixture
def index(tmp_path, monkeypatch):
    def page(request):
        link = f'<a href="../../{checkout.ARCHIVE}#sha256=0">x</a>'
        return request.path == f"/simple/{checkout.PROJECT}/" and request.reply(200, link.encode())

    data = archive_of([*FILES, "src/llama.cpp", "conversion/../../outside"])
    (tmp_path / checkout.ARCHIVE).write_bytes(data)
    monkeypatch.setattr(checkout, "SHA256", hashlib.sha256(data).hexdigest())
    monkeypatch.setattr(checkout, "is_offline_mode", lambda: False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    with serve(tmp_path, page) as server:
        monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/simple")
        yield server


def cached(tmp_path):
    return sorted(p for p in (tmp_path / "cache").rglob("*") if p.is_file() and p.suffix != ".lock")


def test_runs_at_once_fetch_it_once_and_keep_only_the_converter(index, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(checkout.find_checkout, [None] * 4))
    assert len(index.requests) == 2 and cached(tmp_path) == [folder / file for file in FILES]


@pytest.mark.parametrize(("fault", "words"), [("other", "SHA-256"), ("short", "SHA-256"), ("absent", "status 404")])
def test_a_bad_archive_leaves_nothing(index, tmp_path, fault, words):
    file = tmp_path / checkout.ARCHIVE
    good = file.read_bytes()
    file.unlink() if fault == "absent" else file.write_bytes(archive_of(FILES) if fault == "other" else good[:50])
    with pytest.raises(bitwright.BitwrightError, match=f"{words}.*--llama-cpp"):
        checkout.find_checkout()
    assert not cached(tmp_path)
    file.write_bytes(good)
    assert checkout.find_checkout().is_dir()


def test_offline_the_error_names_the_ways_out(no_converter, source_of, out, tmp_path):
    arguments = ["quantize", source_of("phi3"), "-o", out, "--to", "gguf", "--bits", 8]
    error = " ".join(cli(*arguments, code=2).stderr.split())
    assert all(word in error for word in ("network", "--llama-cpp", "--metadata-from")) and not out.exists()
    assert "conversion/base.py" in cli(*arguments, "--llama-cpp", tmp_path, code=2).stderr
    assert "--to gguf" in cli(*arguments, "--llama-cpp", tmp_path, "--to", "mlx", code=2).stderr


def test_a_named_checkout_is_used_and_not_recorded(converter, no_converter, source_of, out, tmp_path):
    bitwright.plan(source_of("phi3"), tmp_path / "plan.json", to="gguf", bits=8, effort="quick", llama_cpp=converter)
    result = bitwright.quantize(source_of("phi3"), out, plan=tmp_path / "plan.json", llama_cpp=converter)
    assert result.comparison.artifacts[0].kl < 1e-3
    assert not any(str(converter).encode() in file.read_bytes() for file in [*out.iterdir(), tmp_path / "plan.json"])


def test_a_checkpoints_code_never_runs(converter, tmp_path, out):
    """The converter of GLM-4 asks for the tokenizer with trust_remote_code=True."""
    source, mark = tiny.make(tmp_path / "source", "glm4", head_dim=16, pad_token_id=1), tmp_path / "ran"
    (source / "own.py").write_text(f"open({str(mark)!r}, 'w').close()")
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": ["own.Own", "own.Own"]}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    bitwright.quantize(source, out, to="gguf", bits=8, effort="quick")
    torch.save({}, tmp_path / "pickled")
    with imported(converter):
        with pytest.raises(ConverterError, match="code"):
            AutoTokenizer.from_pretrained(source, trust_remote_code=True)
        with pytest.raises(ConverterError, match="unpickle"):
            torch.load(tmp_path / "pickled")
    assert not mark.exists() and torch.load(tmp_path / "pickled") == {}
    assert sys.modules["gguf"] is gguf and "conversion" not in sys.modules
