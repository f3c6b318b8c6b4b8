"""Embedders, rerankers and classifiers in the runtimes that their outputs are for."""

import json

import gguf
import pytest
import readers
import torch
from local_server import llama_server
from readers import QUERY, TEXTS
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import bitwright

pytestmark = pytest.mark.job_steps("runtime")

EMBEDDERS = [
    "bert",
    "bert with unigrams",
    "xlm-roberta",
    "roberta",
    "distilbert",
    "modernbert",
    "qwen3",
    "llama",
    "gemma",
    "masked bert",
    "causal qwen3",
    "qwen3 without prefixes",
]
CROSS_ENCODERS = ["bert reranker", "xlm-roberta reranker", "modernbert reranker"]
QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct provided"
    '. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search '
    "query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n"
    "<think>\n\n</think>\n\n"
)


def in_float(source, out):
    result = bitwright.quantize(source, out, to="gguf", bits="float", effort="quick")
    assert result.comparison.artifacts[0].runtime == "llama.cpp"
    return result.comparison.artifacts[0]


def served_scores(file):
    with llama_server(file, "--reranking") as post:
        results = post("rerank", query=QUERY, documents=TEXTS)["results"]
    return torch.tensor([found["relevance_score"] for found in sorted(results, key=lambda found: found["index"])])


@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder_matches_in_llama_cpps_server(converter, llama_cpp_on_path, reader_of, out, name):
    score = in_float(reader_of(name), out)
    assert score.kl_decoded < 1e-9
    assert score.kl_median < 1e-4
    with llama_server(out / "model.gguf", "--embeddings") as post:
        served = torch.tensor([found["embedding"] for found in post("v1/embeddings", input=TEXTS)["data"]])
    torch.testing.assert_close(served, readers.vectors(reader_of(name)), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", CROSS_ENCODERS)
def test_a_cross_encoder_matches_in_llama_cpps_server(converter, llama_cpp_on_path, reader_of, out, name):
    score = in_float(reader_of(name), out)
    assert score.kl == pytest.approx(score.kl_decoded, abs=2e-4)
    torch.testing.assert_close(served_scores(out / "model.gguf"), readers.scores(reader_of(name)), atol=5e-3, rtol=0)
    assert not (out / "Modelfile").exists()
    assert ("token type" in (out / "README.md").read_text()) == (name == "bert reranker")


@pytest.mark.parametrize("name", ["qwen3 reranker", "untied qwen3 reranker", "qwen3 reranker with a head"])
def test_a_qwen_reranker_matches_in_llama_cpps_server(llama_cpp_on_path, reader_of, out, name):
    source = reader_of(name)
    assert in_float(source, out).kl < 1e-5
    tokenizer = AutoTokenizer.from_pretrained(source)
    inputs = [tokenizer(QWEN_PROMPT.format(QUERY, text), return_tensors="pt") for text in TEXTS]
    if name.endswith("head"):
        model = AutoModelForSequenceClassification.from_pretrained(source)
        expected = torch.stack([model(**one).logits[0, 0].sigmoid() for one in inputs])
    else:
        model = AutoModelForCausalLM.from_pretrained(source)
        answers = tokenizer.convert_tokens_to_ids(["yes", "no"])
        expected = torch.stack([model(**one).logits[0, -1, answers].softmax(0)[0] for one in inputs])
    torch.testing.assert_close(served_scores(out / "model.gguf"), expected, atol=2e-3, rtol=0)
    assert "output.weight" not in {tensor.name for tensor in gguf.GGUFReader(out / "model.gguf").tensors}


def test_a_classifier_keeps_its_labels_in_llama_cpp(converter, llama_cpp_on_path, reader_of, out):
    assert in_float(reader_of("bert classifier"), out).kl_median < 1e-5
    labels = gguf.GGUFReader(out / "model.gguf").fields["bert.classifier.output_labels"].contents()
    assert labels == list(readers.LABELS.values())


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_an_embedder_answers_in_ollama(converter, ollama, reader_of, out, name):
    create, post = ollama
    bitwright.quantize(reader_of(name), out, to="ollama", like="Q8_0", effort="quick")
    create(name, out / "Modelfile")
    texts = [text for text in TEXTS if text.isascii()]  # Ollama 0.24 strips no accents for WordPiece.
    served = torch.tensor(post("embed", model=name, input=texts, options={"num_thread": 1})["embeddings"])
    assert (served * readers.vectors(reader_of(name), texts)).sum(-1).min() > 0.999


def test_another_tools_file_is_scored_and_its_missing_head_named(converter, llama_cpp_on_path, reader_of, tmp_path):
    source = reader_of("bert reranker")
    ours = bitwright.quantize(source, tmp_path / "ours", to="gguf", like="Q4_0", tokens=2048, baseline=True)
    assert ours.comparison.artifacts[0].baseline.score.ranking_agreement > 0.5
    whole = gguf.GGUFReader(tmp_path / "ours/model.gguf")
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "bert")
    for key, field in whole.fields.items():
        if key.startswith(("bert.", "tokenizer.")) and key != "bert.pooling_type":
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in whole.tensors:
        if tensor.name not in ("cls.weight", "cls.bias"):  # llama.cpp's converter leaves out the pooler.
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    found = bitwright.compare(source, [tmp_path / "ours", tmp_path / "theirs.gguf"], runtime=True, windows=64)
    assert not found.artifacts[0].failures
    assert any("lacks cls." in failure for failure in found.artifacts[1].failures)
    assert found.artifacts[0].ranking_agreement > found.artifacts[1].ranking_agreement


@pytest.mark.families
@pytest.mark.parametrize(
    ("name", "to", "said"),
    [
        ("bert with tanh", "gguf", "leave out its dense layer, 2_Dense"),
        ("mpnet", "gguf", "no pooling by max and"),
        ("distilbert classifier", "gguf", "no scoring head"),
        ("bert reranker", "ollama", "Ollama gives no scores"),
        *(("bert", to, "Use --to gguf or --to compressed-tensors") for to in ("mlx", "jang", "cactus", "autoround")),
    ],
)
def test_a_runtime_that_would_compute_something_else_is_refused(converter, reader_of, out, name, to, said):
    with pytest.raises(bitwright.BitwrightError, match=said):
        bitwright.quantize(reader_of(name), out, to=to, bits=4)
    assert not out.exists()


@pytest.mark.families
@pytest.mark.parametrize("name", [*EMBEDDERS, "bert with tanh", "mpnet"])
def test_an_embedder_loads_in_sentence_transformers(reader_of, tmp_path, out, name):
    source = reader_of(name)
    bitwright.quantize(source, out, to="compressed-tensors", bits=4, group_size=32, tokens=1024)
    text = tmp_path / "text.json"
    text.write_text(json.dumps([{"query": text} for text in TEXTS]))
    (score,) = bitwright.compare(source, out, text=text).artifacts
    cosines = (readers.vectors(source, prompt_name="query") * readers.vectors(out, prompt_name="query")).sum(-1)
    assert 1e-6 < score.kl < 0.05
    assert score.kl == pytest.approx(1 - cosines.double().mean().item(), rel=0.02)


@pytest.mark.families
def test_only_an_output_for_servers_has_several_schemes(reader_of, tmp_path):
    """Transformers would decode them all with one, and give nonsense without a word."""
    source = reader_of("bert")
    usual = bitwright.quantize(source, tmp_path / "usual", to="compressed-tensors", bpw=18.5, effort="quick")
    assert len({tensor.scheme for tensor in usual.plan.tensors} - {"float"}) == 1
    assert (readers.vectors(source) * readers.vectors(usual.output)).sum(-1).min() > 0.99
    mixed = bitwright.quantize(source, tmp_path / "mixed", to="vllm", bits=4, pins=["*.0.*=8"], effort="quick")
    assert "SentenceTransformer(" not in (mixed.output / "README.md").read_text()
    with pytest.raises(ValueError, match="Transformers misreads"):
        readers.vectors(mixed.output)


@pytest.mark.families
@pytest.mark.parametrize("name", [name for name in readers.MODELS if name.endswith(("classifier", "reranker"))])
def test_a_model_that_scores_loads_in_transformers_with_its_head(reader_of, out, name):
    source = reader_of(name)
    result = bitwright.quantize(source, out, to="compressed-tensors", bits=8, group_size=32, tokens=2048)
    assert result.comparison.artifacts[0].kl < 1e-3
    builder = AutoModelForCausalLM if "qwen3" in name else AutoModelForSequenceClassification
    quantized, loading = builder.from_pretrained(out, output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    original = builder.from_pretrained(source)
    assert quantized.config.id2label == original.config.id2label
    inputs = AutoTokenizer.from_pretrained(out)(TEXTS, padding=True, return_tensors="pt")
    assert 0 < (quantized(**inputs).logits - original(**inputs).logits).abs().mean() < 0.03
