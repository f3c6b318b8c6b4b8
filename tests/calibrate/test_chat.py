"""Whatever a template takes, a conversation's text comes out of it."""

import json

import pytest
import tiny
from reading import TEMPLATE, backend, read
from running import open_source
from transformers import AutoTokenizer

import bitwright
from bitwright.calibrate import sampling
from bitwright.text.chat import Chat

ASKED, ANSWERED = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
SYSTEM = {"role": "system", "content": "s"}
TOOL = {"type": "function", "function": {"name": "depth"}}


def each(body):
    return "{% for m in messages %}<{{ m.role }}>" + body + "{% endfor %}"


PARTS = each("{% for part in m.content %}{{ part.text }}{% endfor %}")


@pytest.mark.parametrize("template", [TEMPLATE, PARTS, each("{{ m.content[0].text }}"), each("{{ '' + m.content }}")])
def test_content_is_given_as_the_template_takes_it(template):
    # "a" and "s" are also in the names of the roles.
    assert read([[SYSTEM, ASKED, ANSWERED]], template) == ("<system>s<user>a<assistant>b", [])


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}", "river=grün"),
        ("{{ c.function.arguments | tojson }}", '{"river": "grün"}'),
        ("{{ '' + c.function.arguments }}", '{"river": "grün"}'),
        ("{{ c.function.arguments }}", '{"river": "grün"}'),
    ],
)
@pytest.mark.parametrize("saved", [dict, json.dumps])
def test_arguments_are_given_as_the_template_takes_them(written, expected, saved):
    call = {"function": {"name": "depth", "arguments": saved({"river": "grün"})}}
    template = each("{{ m.content }}{% for c in m.tool_calls %}" + written + "{% endfor %}")
    messages = [ASKED, {"role": "assistant", "content": None, "tool_calls": [call]}]
    assert read([messages], template) == (f"<user>a<assistant>{expected}", [])


def test_tools_reach_the_template():
    template = "{{ tools[0].function.name }}" + TEMPLATE
    assert read([{"messages": [ASKED], "tools": [TOOL]}], template) == ("depth<user>a", [])


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
def test_earlier_reasoning_may_be_dropped(key):
    template = each("{% if loop.last %}({{ m." + key + " }}){% endif %}{{ m.content }}")
    messages = [ASKED, ANSWERED | {"reasoning": "x"}, ASKED, ANSWERED | {"reasoning": "y"}]
    assert read([messages], template) == ("<user>a<assistant>b<user>a<assistant>(y)b", [])


_ALTERNATES = "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('no') }}{% endif %}"
_CALLING = ANSWERED | {"tool_calls": [{"name": "f", "arguments": {"x": 1}}]}


@pytest.mark.parametrize(
    ("template", "record", "expected", "kind"),
    [
        (each("{{ m.content if m.role != 'system' }}"), [SYSTEM, ASKED], "<user>s\n\na", "system prompts"),
        (each(_ALTERNATES + "{{ m.content }}"), [SYSTEM, ASKED], "<user>s\n\na", "system prompts"),
        (each(_ALTERNATES + "{{ m.content }}"), [ASKED, ASKED], "<user>a\n\na", "repeated roles"),
        (each("{{ m.content if m.role != 'tool' }}"), [{"role": "tool", "content": "t"}], "<user>t", "other roles"),
        (TEMPLATE, {"messages": [ASKED], "tools": [TOOL]}, f"<system>{json.dumps(TOOL)}<user>a", "tools"),
        (TEMPLATE, [_CALLING], '<assistant>b\n\n{"name": "f", "arguments": {"x": 1}}', "tool calls"),
        (None, [_CALLING], 'assistant: b\n\n{"name": "f", "arguments": {"x": 1}}\n', "tool calls"),
        (TEMPLATE, [ANSWERED | {"thinking": "r"}], "<assistant>r\n\nb", "reasoning"),
        (
            each("{{ m.content.split('</think>')[-1] }}"),
            [{"role": "assistant", "content": "<think>r </think>b"}],
            "<assistant>r b",
            "reasoning",
        ),
    ],
)
def test_text_without_a_place_goes_into_a_message_with_a_notice(template, record, expected, kind):
    text, (notice,) = read([record] * 2, template)
    assert text == f"{expected}\n\n{expected}" and notice.endswith(f": {kind} (2).")


@pytest.mark.parametrize(
    ("template", "cause"),
    [(each("{{ m.content if m.role == 'user' }}"), "leaves out its text"), ("{{ raise_exception('No!') }}", "No!")],
)
def test_a_template_that_loses_the_text_is_refused(template, cause):
    with pytest.raises(bitwright.BitwrightError, match=cause):
        read([[ASKED, ANSWERED]], template)


def test_a_template_that_prints_the_date_gets_a_fixed_one():
    template = """{{ "On " + strftime_now('%B %d, %Y') }}, {{ strftime_now("%d %b") }}""" + TEMPLATE
    assert Chat(backend(template)).ask("a") == "On January 01, 2025, 01 Jan<user>a"


def test_prompts_reach_the_model_through_a_template_of_parts(dense, tmp_path):
    def with_template(name, template):
        folder = tiny.edited(dense, tmp_path / name)
        AutoTokenizer.from_pretrained(dense, chat_template=template).save_pretrained(folder)
        return folder

    parts, strings, deaf = with_template("a", PARTS), with_template("b", TEMPLATE), with_template("c", each(""))
    found, expected = (sampling._prompts(open_source(folder).tokenizer, 0) for folder in (parts, strings))
    assert all(next(found) == next(expected) for _ in range(10))
    answers = [bitwright.generate(folder, "river \udcff", max_tokens=4) for folder in (parts, strings)]
    assert answers[0] == answers[1]
    with pytest.raises(bitwright.BitwrightError, match=r"leaves out its text\. Use --raw"):
        bitwright.generate(deaf, "river")
