"""A conversation in a model's chat template, with none of its text lost.

Templates differ in what they take, and most pass over the rest in silence. So a conversation is first rendered with a
mark in each of its texts. What does not come out is moved to a place that the template has.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date
from itertools import product
from typing import Any

from jinja2 import TemplateError

from bitwright.errors import BitwrightError

Message = dict[str, Any]

#: Templates know a message's reasoning by any of these.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# Some templates print today's date, which would make the same seed give other tokens tomorrow.
_TEMPLATE_DATE = date(2025, 1, 1)
_TODAY = re.compile(r"""\bstrftime_now\(\s*(["'][^"']*["'])\s*\)""")
_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)
_MARK = "80417{:04}3"  # Digits survive a template's filters.


class ChatError(BitwrightError):
    """A template that rejects a conversation, or leaves out its text. The message continues "The template ..."."""


@dataclass
class Conversation:
    """A chat in OpenAI's layout, but every content is a string, and a call's arguments a mapping if they can be."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class _Trial:
    """One way to hand a conversation to a template, and the kinds of text that it loses."""

    parts: bool
    arguments_as_text: bool
    lost: list[str]


class Chat:
    """Renders conversations in a Transformers tokenizer's template, or in `template`, or else as plain lines."""

    def __init__(self, backend: Any, template: str | None = None) -> None:
        self._backend = backend
        self._template = template
        #: Per kind of text, in how many conversations it had to be moved.
        self.moved = Counter[str]()

    def ask(self, question: str) -> str:
        """Return the prompt after which the model answers a question."""
        return self.render(Conversation([{"role": "user", "content": question}]), prompt=True)

    def render(self, conversation: Conversation, *, prompt: bool = False, images: int = 0) -> str:
        """Return a conversation as text, moving one more kind of text at a time until the template loses nothing.

        With `prompt`, the text ends where the model answers. So many `images` are put before the first question.
        """
        marked, marks = _marked(conversation)
        moves: set[str] = set()
        while True:
            try:
                best = self._best(_moved(marked, moves)[0], marks, prompt, images)
                if not best.lost:
                    fitted, moved = _moved(conversation, moves)
                    text = self._apply(fitted, best.parts, best.arguments_as_text, prompt, images)
                    self.moved.update(moved)
                    return text
                lost = best.lost
                failure = f"leaves out its {lost[0]}"
            except _TEMPLATE_ERRORS as error:
                lost = []
                failure = f"rejects it ({' '.join(str(error).split())})"
            untried = [kind for kind in (*lost, "repeated roles", *_MOVES) if kind in _MOVES and kind not in moves]
            if not untried:
                raise ChatError(failure)
            moves.add(untried[0])

    def _best(self, marked: Conversation, marks: dict[str, str], prompt: bool, images: int) -> _Trial:
        """Try contents as strings and as typed parts, and arguments as mappings and as JSON. Return the best."""
        calls = _calls(marked)
        parts_options = [True] if images else [False, True]
        as_text_options = [False, True] if calls else [False]
        trials = []
        errors = []
        for parts, as_text in product(parts_options, as_text_options):
            try:
                text = self._apply(marked, parts, as_text, prompt, images)
            except _TEMPLATE_ERRORS as error:
                errors.append(error)
                continue
            # A template that takes strings prints anything else as Python does.
            if parts and "{'type': 'text', 'text': " in text:
                errors.append(TypeError("it takes no typed parts"))
                continue
            lost = [kind for mark, kind in marks.items() if mark not in text]
            mappings = [call["arguments"] for call in calls if isinstance(call["arguments"], dict)]
            if not as_text and any(str(arguments) in text for arguments in mappings):
                lost.append("tool calls")
            trials.append(_Trial(parts, as_text, lost))
            if not lost:
                break
        if not trials:
            raise errors[0]
        return min(trials, key=lambda trial: len(trial.lost))

    def _apply(self, conversation: Conversation, parts: bool, as_text: bool, prompt: bool, images: int) -> str:
        if not (self._template or self._backend.chat_template):
            return "".join(f"{message['role']}: {message['content']}\n" for message in conversation.messages)
        if as_text:
            conversation = deepcopy(conversation)
            for call in _calls(conversation):
                if not isinstance(call["arguments"], str):
                    call["arguments"] = _json(call["arguments"])
        messages = conversation.messages
        if parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
            asking = next((message for message in messages if message["role"] == "user"), messages[0])
            asking["content"][:0] = [{"type": "image"}] * images
        tools = conversation.tools or None
        template = self._template or self._backend.get_chat_template(tools=tools)
        text: str = self._backend.apply_chat_template(
            messages,
            tools=tools,
            chat_template=_TODAY.sub(lambda call: _TEMPLATE_DATE.strftime(call[1]), template),
            tokenize=False,
            add_generation_prompt=prompt,
        )
        return text


def prompt_format(backend: Any) -> str | None:
    """Return a tokenizer's chat template, filled with placeholders, or None if it has none."""
    if not backend.chat_template:
        return None
    messages = [{"role": "system", "content": "{system_prompt}"}, {"role": "user", "content": "{prompt}"}]
    return Chat(backend).render(Conversation(messages), prompt=True)


def _calls(conversation: Conversation) -> list[dict[str, Any]]:
    return [call["function"] for message in conversation.messages for call in message.get("tool_calls", ())]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _marked(conversation: Conversation) -> tuple[Conversation, dict[str, str]]:
    """Return a copy with a mark in each text that must come out, and the kind of text that each mark stands for."""
    marked = deepcopy(conversation)
    marks: dict[str, str] = {}

    def mark(kind: str) -> str:
        new = _MARK.format(len(marks))
        marks[new] = kind
        return new

    for message in marked.messages:
        if message["content"].strip():
            kinds = {"user": "text", "assistant": "text", "system": "system prompts"}
            message["content"] += mark(kinds.get(message["role"], "other roles"))
    for call in _calls(marked):
        if isinstance(call["arguments"], dict):
            call["arguments"]["marked"] = mark("tool calls")
        else:
            call["arguments"] = f"{call['arguments']}{mark('tool calls')}"
    for tool in marked.tools:
        tool["function"]["name"] += mark("tools")
    last = marked.messages[-1]  # Templates rightly drop the reasoning of earlier turns.
    if last["role"] == "assistant" and re.search(r"[^\s>]\s*</think>", last["content"]):
        last["content"] = last["content"].replace("</think>", f"{mark('reasoning')}</think>", 1)
    elif last.get("reasoning"):
        last |= dict.fromkeys(REASONING_KEYS, last["reasoning"] + mark("reasoning"))
    return marked, marks


def _moved(conversation: Conversation, kinds: set[str]) -> tuple[Conversation, list[str]]:
    """Return the conversation with these kinds of text moved, and those of the kinds that it had."""
    moved = []
    for kind, move in _MOVES.items():
        if kind in kinds:
            before = conversation
            conversation = deepcopy(conversation)
            move(conversation)
            if conversation != before:
                moved.append(kind)
    return conversation, moved


def _reasoning_into_answer(conversation: Conversation) -> None:
    for message in (message for message in conversation.messages if message["role"] == "assistant"):
        reasoning, *_ = [message.pop(key, "") for key in REASONING_KEYS]
        message["content"] = _joined(reasoning, re.sub("</?think>", "", message["content"]))


def _calls_into_answer(conversation: Conversation) -> None:
    for message in conversation.messages:
        calls = message.pop("tool_calls", ())
        message["content"] = _joined(message["content"], *(_json(call["function"]) for call in calls))


def _tools_into_system_prompt(conversation: Conversation) -> None:
    messages = conversation.messages
    tools = conversation.tools
    conversation.tools = []
    if tools and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    messages[0]["content"] = _joined(messages[0]["content"], *map(_json, tools))


def _other_roles_to_usual(conversation: Conversation) -> None:
    for message in conversation.messages:
        if message["role"] not in ("system", "user", "assistant"):
            message["role"] = "system" if message["role"] == "developer" else "user"


def _system_prompts_into_question(conversation: Conversation) -> None:
    if prompts := [message for message in conversation.messages if message["role"] == "system"]:
        for message in prompts:
            message["role"] = "user"
        _join_repeated_roles(conversation)


def _join_repeated_roles(conversation: Conversation) -> None:
    joined = conversation.messages[:1]
    for message in conversation.messages[1:]:
        last = joined[-1]
        if message["role"] == last["role"] != "tool" and "tool_calls" not in last:
            last |= message | {"content": _joined(last["content"], message["content"])}
        else:
            joined.append(message)
    conversation.messages = joined


#: In the order in which they apply: tools may go to the system prompt, and that to the question.
_MOVES: dict[str, Callable[[Conversation], None]] = {
    "reasoning": _reasoning_into_answer,
    "tool calls": _calls_into_answer,
    "tools": _tools_into_system_prompt,
    "other roles": _other_roles_to_usual,
    "system prompts": _system_prompts_into_question,
    "repeated roles": _join_repeated_roles,
}
