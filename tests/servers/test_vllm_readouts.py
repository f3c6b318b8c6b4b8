"""Embedders, rerankers and classifiers with mixed widths in real vLLM on a CPU, beside their sources."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import readers
import torch
from readers import QUERY, TEXTS
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import bitwright

PYTHON = os.environ.get("VLLM_PYTHON") or Path(sys.prefix, "vllm/bin/python")
CASES = {
    "bert embedder": "bert",
    "qwen3 embedder": "qwen3",
    "modernbert embedder": "modernbert",
    "bert reranker": "bert reranker",
    "xlm-roberta reranker": "xlm-roberta reranker",
    "bert classifier": "bert classifier",
}


@pytest.fixture(scope="module")
def served(reader_of, tmp_path_factory):
    if not Path(PYTHON).exists():
        pytest.skip("vLLM is not installed")
    root = tmp_path_factory.mktemp("vllm")
    for case, name in CASES.items():
        bitwright.quantize(
            reader_of(name), root / case, to="vllm", bits=8, group_size=32, pins=["*.1.*=8/64"], effort="quick"
        )
        examples = [[QUERY, text] if "reranker" in case else [text] for text in TEXTS]
        (root / case / "examples.json").write_text(json.dumps(examples))
    script = Path(__file__).with_name("run_vllm.py")
    subprocess.run([PYTHON, script, "", *(root / case for case in CASES)], check=True, capture_output=True)
    return {case: torch.load(root / case / "vllm.pt") for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_vllm_gives_the_sources_outputs(served, reader_of, case):
    assert "error" not in served[case], served[case]["error"]
    source = reader_of(CASES[case])
    if "embedder" in case:
        expected = readers.vectors(source)
    elif "reranker" in case:
        expected = readers.scores(source)[:, None]
    else:
        inputs = AutoTokenizer.from_pretrained(source)(TEXTS, padding=True, return_tensors="pt")
        expected = AutoModelForSequenceClassification.from_pretrained(source)(**inputs).logits
    torch.testing.assert_close(served[case]["outputs"].float(), expected, atol=0.03, rtol=0)
