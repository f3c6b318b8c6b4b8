"""Tokenizers of each kind, GGUF files that hold only their vocabulary, and llama.cpp's reading of those."""

import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import gguf
import pytest
import tiny
from running import open_source
from sentencepiece import SentencePieceTrainer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from bitwright.formats.gguf.tokenizer.pretokenizers import RULES
from bitwright.formats.gguf.tokenizer.write import add_vocabulary

SPECIALS = ["<|start|>", "<|stop|>", "<|turn|>", "<|tool|>", "<|look|>", "<|eot_id|>"]
TEMPLATE = tiny.TEMPLATE.replace("<|end|>", "<|stop|>")
#: Bits of prose, code, numbers and other scripts.
PLAIN = [
    *(
        "the",
        "River",
        "HTTP",
        "getX",
        "x_1",
        "'s",
        "'LL",
        "'re",
        "n't",
        " é ",
        " жук ",
        "中文",
        "かな",
        "한",
        "سلام",
        "😀",
    ),
    *("1", "22", "333", "2024", "0.5", "٣", "½", ".", ",", "(", ")]", "/", "//", "=", "-", "“", "。", "$", "€"),
    *(" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000"),
]
CASED_OR_MARKED = ["é", "жук", "Ж", "É", "e\u0301", "नमस्ते", "ดี", "\u200d", "❤️"]


def texts(count, seed, bits=(*PLAIN, *CASED_OR_MARKED)):
    """Return so many short random texts."""
    chooser = random.Random(seed)
    return ["".join(chooser.choices(bits, k=chooser.randint(1, 12))) for _ in range(count)]


def splitter(rule):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in RULES.get(rule, ())]
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])


@cache
def _trained(rule, size):
    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = splitter(rule), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator(texts(20_000, 0), trainer)
    return made.to_str()


def byte_level(rule="qwen2", size=tiny.VOCABULARY, *, crossing=False, single=None):
    """Return a byte-level tokenizer that splits by one of llama.cpp's rules.

    With `crossing`, merges cross every boundary of the rule, so that a wrong split gives other tokens.
    """
    made = Tokenizer.from_str(_trained(None if crossing else rule, size))
    made.pre_tokenizer = splitter(rule)
    if single:
        made.post_processor = processors.TemplateProcessing(
            single=single, special_tokens=[(token, index) for index, token in enumerate(SPECIALS)]
        )
    return made


def sentencepiece_model():
    model, lines = io.BytesIO(), (tiny.words(30, seed).replace("\n", "") for seed in range(100))
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "num_threads": 1}
    SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=tiny.VOCABULARY, minloglevel=2, **settings
    )
    return model.getvalue()


def source(dense, folder, made, config=None, files=None, **settings):
    """Copy a model with this tokenizer and no generation config. Settings of None are left out."""
    tiny.edited(dense, folder, **config or {})
    for file in ("tokenizer.json", "generation_config.json", "chat_template.jinja"):
        (folder / file).unlink()
    if isinstance(made, bytes):
        (folder / "tokenizer.model").write_bytes(made)
    else:
        made.save(str(folder / "tokenizer.json"))
        settings = {"bos_token": "<|start|>", "eos_token": "<|stop|>", "chat_template": TEMPLATE} | settings
    settings = {key: value for key, value in settings.items() if value is not None}
    for file, content in ({"tokenizer_config.json": settings} | (files or {})).items():
        (folder / file).write_text(json.dumps(content))
    return folder


def vocabulary_file(folder, path, **changes):
    """Write a GGUF of a source's vocabulary alone, with `changes` to its keys. None removes a key."""
    tokenizer, writer = open_source(folder).tokenizer, gguf.GGUFWriter(path, "llama")
    add_vocabulary(writer, tokenizer, len(tokenizer.vocabulary))
    for name, value in changes.items():
        key = f"tokenizer.{name}" if name == "chat_template" else f"tokenizer.ggml.{name}"
        writer.kv_data[0].pop(key, None)
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def _tokenize(file, text):
    program = shutil.which("llama-tokenize", path=f"{Path(sys.prefix, 'llama/bin')}{os.pathsep}{os.environ['PATH']}")
    if not program:
        pytest.skip("llama.cpp is not installed")
    command = [program, "-m", file, "--stdin", "--ids", "--no-escape"]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=True)


def llama_tokens(file, text):
    """Return the ids that llama.cpp gives a text."""
    return json.loads(_tokenize(file, text).stdout)


def llama_stops(file):
    """Return the ids at which llama.cpp stops generating."""
    return set(map(int, re.findall(rb"EOG token +=\s*(\d+)", _tokenize(file, "a").stderr)))
