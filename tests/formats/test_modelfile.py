"""Modelfiles and, where it is installed, what Ollama makes of them."""

import json

import pytest
import tiny
from gguf_inputs import add_drafter
from running import open_source
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

import bitwright
from bitwright.codecs.scheme import GGUF_TYPES
from bitwright.formats.gguf.container import open_either
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.gguf.ollama.modelfile import Loading, modelfile
from bitwright.formats.gguf.ollama.releases import sampling_parameters
from bitwright.formats.gguf.tokenizer.special import Vocabulary
from bitwright.formats.labels import Labels
from bitwright.formats.options import Options

_SPLIT = "{% set has = messages[0].role == 'system' %}{% set rest = messages[has|int:] %}"
_ROLES = "{% for m in rest %}<{{ m.role }}>\n\n{{ m.content }}<|end|>{% endfor %}<assistant>"
_OPENS = _SPLIT + "<system>{{ messages[0].content if has else DEFAULT }}<|end|>" + _ROLES
_INST = (
    "{% for m in rest %}{% if m.role == 'user' %}[Q]{% if has and loop.WHICH %}{{ messages[0].content }}: {% endif %}"
)
_INST += "{{ m.content }}[A]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
HOSTILE = 'a """\nPARAMETER stop x\n{{ .Prompt }} }} \\ END \t\u200b 中 😀 "'
TEMPLATES = {
    "default": _OPENS.replace("DEFAULT", "'Be kind.\nBe \"brief\" too.'"),
    "hostile": _OPENS.replace("DEFAULT", json.dumps(HOSTILE, ensure_ascii=False)),
    "dated": _OPENS.replace("DEFAULT", "strftime_now('%B %d, %Y') ~ ' or ' ~ strftime_now('%d %b %Y')"),
    "optional": "{% set rest = messages %}" + _ROLES,
    "first": _SPLIT + _INST.replace("WHICH", "first"),
    "last": _SPLIT + _INST.replace("WHICH", "last"),
}
TURNS = [{"role": role, "content": f"kato {n} mi"} for n, role in enumerate(["user", "assistant"] * 2 + ["user"])]
CHATS = [system + TURNS[:count] for system in ([], [{"role": "system", "content": "su lon"}]) for count in (1, 3, 5)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    source = tiny.make(tmp_path_factory.mktemp("modelfile") / "source", max_position_embeddings=512)
    (source / "chat_template.jinja").write_text("{{ bos_token }}" + TEMPLATES["default"])
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))  # which adds that token too, as Llama 3's does
    tokenizer.post_processor = processors.TemplateProcessing(single="<|start|> $A", special_tokens=[("<|start|>", 0)])
    tokenizer.save(str(source / "tokenizer.json"))
    return bitwright.quantize(source, source.parent / "out", to="gguf", like="Q4_K_M", effort="quick").output


def written_for(made, template):
    vocabulary = Vocabulary(open_either(made).fields)
    vocabulary.template = template
    return modelfile(vocabulary, Labels(), [], {})


def test_ollama_shows_the_type_and_counts_the_sources_tokens(made, ollama):
    create, post = ollama
    create("tiny", made / "Modelfile")
    shown, tokenizer = post("show", model="tiny"), AutoTokenizer.from_pretrained(made)
    assert shown["details"]["quantization_level"] == "Q4_K_M"
    assert shown["system"] == 'Be kind.\nBe "brief" too.' and '"<|end|>"' in shown["parameters"]
    for chat in CHATS:
        answer = post("chat", model="tiny", messages=chat, stream=False, options={"num_predict": 1, "num_thread": 1})
        assert answer["prompt_eval_count"] == len(tokenizer.apply_chat_template(chat, return_dict=False))


@pytest.mark.parametrize("kind", TEMPLATES)
def test_ollama_writes_the_prompts_that_the_template_does(made, ollama, kind):
    (create, post), (text, notices) = ollama, written_for(made, TEMPLATES[kind])
    (made / kind).write_text(text, encoding="utf-8")
    create(kind, made / kind)
    assert not notices and post("show", model=kind)["parameters"].split() == ["stop", '"<|end|>"']
    tokenizer = AutoTokenizer.from_pretrained(made, chat_template=TEMPLATES[kind])
    for chat in CHATS:
        answer = post("chat", model=kind, messages=chat, stream=False, _debug_render_only=True)
        assert answer["_debug_info"]["rendered_template"] == tokenizer.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{{ raise_exception('no') }}", "no TEMPLATE"),
        ("{% if", "no TEMPLATE"),
        (_SPLIT + _ROLES, "no system message"),
        (TEMPLATES["optional"].replace("{{ m.role }}", "{{ loop.index }}"), "differs"),
        (_OPENS.replace("DEFAULT", "strftime_now('%A %Y')"), "date"),
        (TEMPLATES["optional"] + "{{ tools or '' }}", "tools"),
    ],
)
def test_what_a_modelfile_cannot_follow_is_said(made, template, said):
    (notice,) = written_for(made, template)[1]
    assert said in notice


def test_the_sources_text_stays_text(made):
    text = written_for(made, TEMPLATES["hostile"])[0]
    assert text.count('"""') == 2 and text.isascii()
    assert [line.split()[0] for line in text.splitlines() if line[0] != "{"] == ["FROM", "TEMPLATE", "PARAMETER"]


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, {"repeat_penalty": 1}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0, "repeat_penalty": 1}),
        ({"do_sample": True}, {"temperature": 1, "top_k": 50, "top_p": 1, "repeat_penalty": 1}),
        ({"top_k": 0, "top_p": "all"}, {"temperature": 1, "top_k": 0, "top_p": 1, "repeat_penalty": 1}),
        ({"repetition_penalty": 1.05}, {"repeat_penalty": 1.05, "repeat_last_n": 512}),
    ],
)
def test_no_default_of_ollamas_overrides_what_the_source_asks(generation, expected):
    assert sampling_parameters(generation, 512) == expected


def test_the_modelfile_names_every_part_and_the_fitted_context(made, dense, out):
    result = bitwright.quantize(dense, out, to="gguf", fit="500MB", context=48, split="200KB", effort="quick")
    lines = (out / "Modelfile").read_text().splitlines()
    assert len(result.model_files) > 1 and "PARAMETER num_ctx 48" in lines and "PARAMETER repeat_penalty 1.0" in lines
    assert [line for line in lines if line.startswith("FROM")] == [f"FROM ./{name}" for name in result.model_files]
    assert "0.30.0" in result.manifest.requirements["Ollama"]
    text = modelfile(Vocabulary(open_either(made).fields), Labels(), [], {}, Loading(context=48, cache_bits=8))[0]
    assert "OLLAMA_KV_CACHE_TYPE=q8_0" in text


@pytest.mark.parametrize(("family", "with_towers"), [("gemma3", "Modelfile"), ("idefics3", "Modelfile.vision")])
def test_the_projector_is_named_where_ollama_takes_it(converter, source_of, tmp_path, out, family, with_towers):
    source = tiny.edited(source_of(family), tmp_path / "source")
    (source / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    bitwright.quantize(source, out, to="gguf", bits="float", effort="quick")
    assert [file.name for file in out.glob("Modelfile*") if "FROM ./mmproj.gguf" in file.read_text()] == [with_towers]
    assert ("use an Ollama 0.30.0 or later" in (out / "README.md").read_text()) == (with_towers != "Modelfile")


def test_ollama_runs_a_qwen_that_has_a_prediction_block(converter, ollama, source_of, tmp_path, out):
    create, post = ollama
    source = tiny.edited(source_of("qwen3_5_text"), tmp_path / "source", add_drafter, mtp_num_hidden_layers=1)
    (source / "config.json").write_text(json.dumps(tiny.config(source) | {"full_attention_interval": 2}))
    result = bitwright.quantize(source, out, to="gguf", bits=8, effort="quick")
    create("qwen", out / "Modelfile")
    answer = post("chat", model="qwen", messages=TURNS[:1], stream=False, options={"num_predict": 1, "num_thread": 1})
    assert answer["done"] and "0.24.0" in result.manifest.requirements["Ollama"] and (out / "mtp-model.gguf").exists()


YARN = {"rope_type": "yarn", "rope_theta": 37.0, "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("family", "settings", "kind", "release"),
    [
        ("llama", {}, "Q8_0", "0.24.0"),
        ("llama", {}, "NVFP4", "0.30.0"),
        ("qwen3", {"rope_parameters": YARN}, "Q8_0", "0.30.0"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 4.0}}, "Q8_0", None),
        ("glm_moe_dsa", {}, "Q8_0", "0.30.0"),
        ("glm_moe_dsa", {"indexer_types": ["full", "shared"]}, "Q8_0", None),
    ],
)
def test_ollama_is_offered_only_in_a_release_that_runs_the_file(converter, tmp_path, family, settings, kind, release):
    target = Gguf(open_source(tiny.make(tmp_path / "source", family, **settings)).inventory, Options())
    scheme = next(scheme for scheme in GGUF_TYPES if scheme.name.upper() == kind)
    schemes = {weight: scheme for weight in target.inventory.weights.values() if weight.quantizable}
    assert ("Ollama" in target.cautions(schemes)) == (release is None)
    assert (
        release in target.requirements(schemes)["Ollama"] if release else "Ollama" not in target.requirements(schemes)
    )
    assert "b9222" in target.requirements(schemes)["llama.cpp"]


def test_ollama_gives_gpt_oss_its_tools_as_the_template_does(converter, made, ollama):
    (create, post), template = ollama, (converter / "models/templates/openai-gpt-oss-120b.jinja").read_text()
    vocabulary = Vocabulary(open_either(made).fields)
    vocabulary.template = template
    text, notices = modelfile(vocabulary, Labels(), ["<|end|>", "<|call|>"], {}, Loading("gpt-oss"))
    assert not notices and 'stop "<|end|>"' not in text and 'stop "<|call|>"' in text
    (made / "harmony").write_text(text, encoding="utf-8")
    create("harmony", made / "harmony")

    # Ollama sorts the parameters by name.
    properties = {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "array", "items": {"type": "integer"}},
    }
    properties["unit"] = {"type": "string", "enum": ["C", "F"]}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    tools = [
        {"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": parameters}},
        {"type": "function", "function": {"name": "now", "description": "Time"}},
    ]
    call = {"role": "assistant", "thinking": "look", "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}
    called = [TURNS[0], call, {"role": "tool", "content": "noon"}]
    cases = [(chat, None) for chat in CHATS] + [
        (chat, tools) for chat in (CHATS[0], CHATS[4], called, called + TURNS[1:3])
    ]
    tokenizer = AutoTokenizer.from_pretrained(made, chat_template=template)
    for chat, offered in cases:
        answer = post("chat", model="harmony", messages=chat, tools=offered, stream=False, _debug_render_only=True)
        expected = tokenizer.apply_chat_template(chat, offered, tokenize=False, add_generation_prompt=True)
        assert answer["_debug_info"]["rendered_template"] == expected.removeprefix("<|start|>")
