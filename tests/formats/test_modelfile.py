"""Modelfiles and, where it is installed, what Ollama makes of them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import tiny
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

import bitwright
from bitwright.formats.gguf.container import open_either
from bitwright.formats.gguf.modelfile import modelfile
from bitwright.formats.gguf.special import Vocabulary
from bitwright.formats.labels import Labels

OLLAMA = shutil.which("ollama", path=f"{Path(sys.prefix, 'ollama/bin')}{os.pathsep}{os.environ['PATH']}")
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


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A server of our own, on loopback. Gives a function that creates a model, and one that posts a request."""
    if not OLLAMA:
        pytest.skip("Ollama is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {"HOME": str(tmp_path_factory.mktemp("ollama")), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}

    def create(name, file):
        subprocess.run([OLLAMA, "create", name, "-f", file], env=environment, capture_output=True, check=True)

    def post(path, **body):
        request = Request(f"http://{host}/api/{path}", json.dumps(body).encode() if body else None)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([OLLAMA, "serve"], env=environment, **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post("version")
                    break
                time.sleep(0.1)
            yield create, post
        finally:
            server.terminate()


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
