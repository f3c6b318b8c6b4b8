"""Jobs and comparisons of models that give one output for each example: embedders, rerankers and classifiers."""

import json
import shutil

import pytest
import readers
import torch
from readers import QUERY, TEXTS
from running import Listener, cli, cli_json, open_source
from serving import serve
from transformers import AutoModelForSequenceClassification

import bitwright
from bitwright.calibrate.corpus import CorpusReader, Query
from bitwright.calibrate.windows import Windows
from bitwright.evaluate.agreement import _neighbours, _rankings
from bitwright.evaluate.divergence import trace
from bitwright.measure.objective import Scores, objective_of
from bitwright.measure.passes import measure
from bitwright.model.run.examples import as_windows
from bitwright.text.examples import Encoder

SERVED = {"to": "compressed-tensors", "bits": 4, "group_size": 32}
families = pytest.mark.families


def outputs(source, examples):
    """Return our outputs for some examples, in their own order."""
    order = sorted(range(len(examples)), key=lambda index: len(examples[index].ids))
    (found,) = trace(source.model, as_windows([examples[index].ids for index in order]), lambda _: None)
    return objective_of(source.weights).outputs(found.features)[torch.tensor(order).argsort()]


@families
@pytest.mark.parametrize("name", [name for name, (save, *_) in readers.MODELS.items() if "embedder" in save.__name__])
def test_an_embedders_vectors_are_those_of_sentence_transformers(reader_of, name):
    source = open_source(reader_of(name))
    encoder = Encoder(source.tokenizer, source.inventory)
    for kind in ("query", "document"):
        found = outputs(source, [encoder.text(text, is_query=kind == "query") for text in TEXTS])
        torch.testing.assert_close(found, readers.vectors(reader_of(name), prompt_name=kind), atol=1e-5, rtol=0)


@families
@pytest.mark.parametrize("name", ["bert reranker", "xlm-roberta reranker", "modernbert reranker", "deberta reranker"])
def test_a_rerankers_scores_are_those_of_sentence_transformers(reader_of, name):
    source = open_source(reader_of(name))
    encoder = Encoder(source.tokenizer, source.inventory)
    found = outputs(source, [encoder.pair(QUERY, text) for text in TEXTS])
    torch.testing.assert_close(found[:, 0, 0], readers.scores(reader_of(name)), atol=1e-5, rtol=0)


@families
def test_a_rerankers_own_template_and_answers_are_used(reader_of, tmp_path):
    folder = shutil.copytree(reader_of("qwen3 reranker"), tmp_path / "source")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages if m.role in ('query', 'document') %}{{ m.role }}: {{ m.content }}\n{% endfor %}Fits?"
    )
    readers.CrossEncoder(str(folder), device="cpu").save(str(tmp_path / "saved"), create_model_card=False)
    source = open_source(tmp_path / "saved")
    encoder = Encoder(source.tokenizer, source.inventory)
    found = outputs(source, [encoder.pair(QUERY, text) for text in TEXTS])
    torch.testing.assert_close(found[:, 0, 0], readers.scores(tmp_path / "saved"), atol=1e-4, rtol=0)


@families
def test_the_hessians_predict_the_loss_per_example(reader_of, tmp_path):
    """Noise on a matrix loses what H predicts, which takes the terms between an example's tokens."""
    source = open_source(reader_of("bert"))
    encoder = Encoder(source.tokenizer, source.inventory)
    words = " ".join(TEXTS * 3).split()
    examples = [encoder.text(" ".join(words[i % 40 : i % 40 + 2 + i % 9]), is_query=False) for i in range(200)]
    windows = Windows(as_windows(sorted((example.ids for example in examples), key=len)))
    name = "encoder.layer.0.output.dense"
    statistics = measure(source.model, windows, 0, tmp_path, Listener()).load(name, slice(0, 1))
    assert statistics.tokens.item() == sum(len(example.ids) for example in examples)

    model = readers.SentenceTransformer(str(reader_of("bert")), device="cpu")
    texts = [example.texts[0] for example in examples]
    before = model.encode(texts, convert_to_tensor=True)
    weight = model[0].auto_model.get_parameter(f"{name}.weight")
    original = weight.detach().clone()
    losses = []
    for _ in range(12):
        weight.data = original + 0.002 * torch.randn_like(original)
        losses.append((model.encode(texts, convert_to_tensor=True) - before).square().sum(-1).mean() / 2)
    assert 0.002**2 * statistics.H[0].trace().item() == pytest.approx(torch.stack(losses).mean().item(), rel=0.25)


def test_a_probe_has_the_weight_of_the_kl_however_sure_the_model_is():
    generator = torch.Generator().manual_seed(0)
    logits = 6 * torch.randn(4000, 1, generator=generator)
    objective = Scores(is_one_choice=False)
    outputs = objective.outputs(logits)
    probe = objective.probe(outputs, torch.randint(2, outputs.shape, generator=generator) * 2.0 - 1)[:, 0, 0]
    kl = objective.divergence(outputs.double(), objective.outputs(logits.double() + 0.01)).mean()
    assert (0.01 * probe).square().mean().item() / 2 == pytest.approx(kl.item(), rel=0.1)


def test_agreement_is_counted_by_neighbours_and_by_pairs():
    angles = torch.tensor([0.0, 0.1, 1.0, 1.2])
    expected = torch.stack([angles.cos(), angles.sin()], 1)
    turned = torch.stack([(angles + 1).cos(), (angles + 1).sin()], 1)
    found = _neighbours(expected, turned)
    assert (found["neighbour_overlap"], found["top1"], found["source_index_overlap"]) == (1, 1, 0.75)
    scores = [torch.tensor([3.0, 2.0, 1.0]), torch.tensor([1.0, 2.0])]
    ranked = _rankings(scores, [torch.tensor([3.0, 1.0, 2.0]), torch.tensor([2.0, 1.0])])
    assert ranked == {"top1": 0.5, "ranking_agreement": 0.5}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.jsonl", '{"query": "why", "pos": ["it is\\n\\nso"], "neg": ["no"]}\n{"text": "more"}\n'),
        ("a.json", '[["why", "it is\\n\\nso", "no"], "more"]'),
        ("a.csv", '\ufeffQuery,Positive,Negative\r\nwhy,"it is\r\n\r\nso",no\r\n'),
        ("a.csv", 'anchor,positive,negative\nwhy,"it is\n\nso",no\n'),
    ],
)
def test_records_keep_their_pairs(dense, tmp_path, file, content):
    (tmp_path / file).write_bytes(content.encode())
    corpus = CorpusReader(open_source(dense).tokenizer, Listener(), 2**30, trim=True).corpus(tmp_path / file)
    assert corpus.queries == [Query("why", ("it is\n\nso", "no"))]
    assert corpus.passages == ["it is\n\nso", "no", *["more"] * ("more" in content)]


def test_a_record_may_be_a_query_alone(dense):
    corpus = CorpusReader(open_source(dense).tokenizer, Listener(), 2**30, trim=True).corpus([{"query": "why"}, "so"])
    assert corpus == ([Query("why")], ["so"])


def test_plain_text_is_read_by_paragraphs_or_else_by_lines(dense, tmp_path):
    reader = CorpusReader(open_source(dense).tokenizer, Listener(), 2**30, trim=True)
    (tmp_path / "prose.txt").write_bytes(b"One\r\nwrapped.\r\n\r\nTwo.\r\n")
    assert reader.corpus(tmp_path / "prose.txt").passages == ["One\nwrapped.", "Two."]
    lines = [f"line number {number}" for number in range(300)]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    assert reader.corpus(tmp_path / "lines.txt").passages == lines


@families
def test_calibration_beats_quick_effort_and_the_card_is_an_embedders(reader_of, tmp_path, out):
    source = reader_of("qwen3")
    quick = bitwright.quantize(source, tmp_path / "quick", effort="quick", **SERVED).output
    said = cli("quantize", source, "--to", "vllm", "--bits", 4, "--group-size", 32, "--tokens", 8192, "-o", out).stdout
    assert "An index that the original built" in " ".join(said.split())
    ours, theirs = cli_json("compare", source, out, quick, "--windows", 64, "--html", tmp_path / "page.html")[
        "artifacts"
    ]
    assert 1 - ours["cosine"] < 0.8 * (1 - theirs["cosine"])
    assert 0.5 < ours["neighbour_overlap"] <= 1
    card = (out / "README.md").read_text()
    for line in ("pipeline_tag: sentence-similarity", "library_name: sentence-transformers", "Query: {query}"):
        assert line in card
    assert "bitwright_readout" not in (out / "config.json").read_text()
    assert "erplexity" not in card + (tmp_path / "page.html").read_text().partition("</style>")[2]


@families
@pytest.mark.parametrize(
    "options",
    [
        {"to": "compressed-tensors", "bits": "fp8"},
        {"to": "compressed-tensors", "bpw": 20, "effort": "max"},
        {"to": "gguf", "like": ["Q4_0", "Q8_0"], "save_imatrix": True},
        {"to": "gguf", "max_kl": 0.0005},
    ],
    ids=["rounded inputs", "max effort", "ladder", "max-kl"],
)
def test_each_way_to_size_works_for_a_reranker(converter, reader_of, out, options):
    result = bitwright.quantize(reader_of("xlm-roberta reranker"), out, tokens=2048, **options)
    assert (result.rungs or [result])[0].comparison.artifacts[0].ranking_agreement > 0.8
    assert "pipeline_tag: text-ranking" in (out / "README.md").read_text()


@families
def test_a_plan_a_url_and_the_hub_give_the_same_files(reader_of, hub, tmp_path):
    source = reader_of("bert with tanh")
    text = tmp_path / "mine.jsonl"
    text.write_text(
        "".join(json.dumps({"query": f"ice {i}", "passage": f"{i} {TEXTS[i % 4]}"}) + "\n" for i in range(60))
    )
    settings = {"calibration": [text, "built-in"], "tokens": 2048, **SERVED}

    def made(location, name, **options):
        output = bitwright.quantize(location, tmp_path / name, **options).output
        return [
            (output / file).read_bytes()
            for file in ("model.safetensors", "1_Pooling/config.json", "2_Dense/model.safetensors")
        ]

    direct = made(source, "direct", **settings)
    bitwright.plan(source, tmp_path / "plan.json", **settings)
    assert made(source, "planned", plan=tmp_path / "plan.json") == direct
    with serve(source) as server:
        assert made(server.url, "streamed", **settings) == direct
    with hub(source):
        assert made("owner/model", "downloaded", **settings) == direct


@families
def test_other_pooling_is_measured_again(reader_of, tmp_path):
    source = shutil.copytree(reader_of("bert"), tmp_path / "source")
    settings = {"tokens": 1024, "work_dir": tmp_path / "work", **SERVED}
    bitwright.quantize(source, tmp_path / "mean", **settings)
    (source / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 64, "pooling_mode_cls_token": true}')
    heard = Listener()
    bitwright.quantize(source, tmp_path / "cls", reporter=heard, **settings)
    assert "Measuring" in heard.stages


@families
def test_a_loaded_classifier_is_quantized_and_an_output_converted(reader_of, tmp_path, out):
    model = AutoModelForSequenceClassification.from_pretrained(reader_of("bert classifier"))
    score = bitwright.quantize(model, out, effort="quick", **SERVED).comparison.artifacts[0]
    assert (score.task, score.ppl, score.cosine) == ("text-classification", None, None)
    bitwright.convert(out, tmp_path / "float", to="float")
    assert bitwright.compare(out, tmp_path / "float", windows=16).artifacts[0].kl < 1e-9


@families
def test_what_needs_generated_text_is_refused(reader_of, out):
    source = reader_of("bert")
    for options in (("--rotate",), ("--fit", "1GB"), ("--calibration", "self"), ("--kv-cache", "fp8")):
        said = cli("quantize", source, "--to", "vllm", *options, "-o", out, code=2).stderr
        assert "generate" in said
    assert not out.exists()
    assert "--answers is for" in cli("compare", source, source, "--answers", code=2).stderr
    assert "does not generate" in cli("generate", source, "--prompt", "Hi", code=2).stderr
    cli("audit", source)
    cli("inspect", source)
    cli("plan", source, "--to", "vllm", "--bits", 4, "--group-size", 32, "--effort", "quick", "-o", out)
