"""The prompts for tools and thinking in llama.cpp's server, which is what Ollama runs from release 0.30."""

import pytest
import tiny
from local_server import llama_server
from transformers import AutoTokenizer

import bitwright

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "kato mi"}
CALL = {"type": "function", "id": "1", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CALLED = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "rain"}]


@pytest.mark.parametrize("template", ["Qwen-Qwen3-0.6B", "Qwen-Qwen2.5-7B-Instruct"])
def test_the_prompts_are_the_sources(converter, llama_cpp_on_path, dense, tmp_path, out, template):
    source = tiny.edited(dense, tmp_path / "source")
    (source / "chat_template.jinja").write_text((converter / f"models/templates/{template}.jinja").read_text())
    bitwright.quantize(source, out, to="ollama", effort="quick")
    abilities = "tools and thinking" if "Qwen3" in template else "tools"
    assert f"For {abilities}, use Ollama 0.30.0 or later" in (out / "README.md").read_text()
    # Either of these would keep Ollama from the file's template, or change its prompts.
    assert not any(word in (out / "Modelfile").read_text() for word in ("\nSYSTEM", ".Tools", ".Thinking"))

    tokenizer = AutoTokenizer.from_pretrained(source)
    with llama_server(out / "model.gguf") as post:
        for chat, tools, thinks in [([QUESTION], None, True), ([QUESTION], TOOLS, False), (CALLED, TOOLS, True)]:
            settings = {"enable_thinking": thinks}
            found = post("apply-template", messages=chat, tools=tools, chat_template_kwargs=settings)["prompt"]
            assert found == tokenizer.apply_chat_template(
                chat, tools, add_generation_prompt=True, tokenize=False, **settings
            )
