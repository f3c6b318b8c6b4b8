"""A long text is sampled and tokenized as it would be if it were held whole."""

import json
import re
import tracemalloc
from types import SimpleNamespace

import pyarrow
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from reading import backend, read
from running import Listener, open_source
from tokenizers import Tokenizer, models, normalizers, trainers

from bitwright import textfiles
from bitwright.calibrate import passages
from bitwright.calibrate.documents import Reader
from bitwright.calibrate.rows import table_rows
from bitwright.evaluate import text as compared


@pytest.fixture(scope="module")
def tokenizer(dense):
    return open_source(dense).tokenizer


@given(st.lists(st.text("aé😀\n", max_size=30), max_size=20))
def test_passages_are_slices_of_the_whole(pieces):
    text = "".join(pieces)
    middles = [(2 * i + 1) * (len(text) // 4) // 10 for i in range(5)]
    expected = [text] if len(text) <= 20 else [text[4 * i : 4 * i + 4] for i in middles]
    assert passages.sample(pieces, 20, 5, 4) == expected


def test_a_text_of_which_only_some_is_kept_is_still_sampled_evenly(monkeypatch):
    monkeypatch.setattr(passages, "_ALL_KEPT", 5000)
    found = passages.sample((f"{n:05}" for n in range(20_000)), 100, 4, 5)
    assert list(map(int, found)) == pytest.approx([2500, 7500, 12_500, 17_500], abs=20)


@pytest.mark.parametrize("text", [" \n\n a b \n\n c  \n \n", "  a", "a" + " " * 9 + "b"])
def test_blank_ends_are_dropped_across_chunks(tmp_path, monkeypatch, text):
    monkeypatch.setattr(textfiles, "CHUNK", 2)
    (tmp_path / "a.txt").write_text(text)
    assert read(tmp_path / "a.txt", trim=True)[0] == re.sub(r"\A\s*\n", "", text).rstrip()


def test_parts_give_the_tokens_of_the_whole(tokenizer, monkeypatch):
    monkeypatch.setattr(passages, "_AT_ONCE", 50)
    text = compared.built_in_texts(tokenizer)[0][:3000] + tiny.words(500)
    spaced = Tokenizer(models.BPE())  # as SentencePiece does, it opens every text with a space
    spaced.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    spaced.train_from_iterator(text.split(), trainers.BpeTrainer(vocab_size=300, initial_alphabet=["\n"]))
    for encoder in (tokenizer, SimpleNamespace(encode=lambda part: torch.tensor(spaced.encode(part).ids, dtype=int))):
        assert passages.encode(encoder, text).equal(encoder.encode(text))


def test_compare_takes_windows_from_all_over_a_long_text(tokenizer, monkeypatch):
    text = "".join(f"{n:07} " for n in range(4096))
    whole = compared.spread_windows(tokenizer.encode(text), 2, 8, "")
    assert compared.text_windows([text], tokenizer, 2, 8, "").equal(whole)
    monkeypatch.setattr(compared, "_READ_WHOLE", 0)
    windows = compared.text_windows([text], tokenizer, 2, 8, "")
    assert [tokenizer.backend.decode(window)[:7] for window in windows] == ["0001024", "0003072"]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("line.txt", " ".join),
        ("array.json", json.dumps),
        ("lines.jsonl", lambda texts: "\n".join(map(json.dumps, texts))),
        ("rows.csv", lambda texts: "\n".join(["text", *texts])),
    ],
)
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name, write):
    monkeypatch.setattr(textfiles, "CHUNK", 2**14)
    monkeypatch.setattr(passages, "_IN_MEMORY", 2**16)
    (tmp_path / name).write_text(write(["word " * 1000] * 2000))
    reader = Reader(SimpleNamespace(backend=backend(None)), Listener(), 10**9)
    tracemalloc.start()
    found = passages.sample(reader.read(tmp_path / name), 2**16, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found) == 4 and peak < (tmp_path / name).stat().st_size / 5


def test_a_parquet_file_of_one_group_is_not_held_whole(tmp_path):
    texts = [f"{n:0500}" for n in range(60_000)]
    parquet.write_table(pyarrow.table({"text": texts}), file := tmp_path / "a.parquet", compression="none")
    before = pyarrow.total_allocated_bytes()
    held = [pyarrow.total_allocated_bytes() - before for _ in table_rows(file)]
    assert len(held) == len(texts) and max(held) < file.stat().st_size / 4
