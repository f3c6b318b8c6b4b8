"""The text of one record, in the layouts that fine-tuning libraries use. See docs/calibration.md."""

import ast
import json
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from bitwright.calibrate.parts import Kind, MessagePart, read_part
from bitwright.text.chat import REASONING_KEYS, Conversation, Message

_CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns", "contents", "texts")
_TEXTS = ("text", "content")
_LONE_TEXTS = ("segments", "document", "article", "sentence", "caption", "code")
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human")
_CONTEXT = ("input", "context", "instruction", "question", "passage", "choices", "options")
_ANSWERS = (
    *("completion", "response", "output", "chosen", "preferred_output", "solution", "answer", "answers"),
    *("completions", "outputs", "target", "targets", "assistant", "summary"),
)
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "output"))
_IMAGES = ("images", "image", "image_path", "image_url")
_ROLES = ("user", "assistant", "system", "developer", "tool")
_SYNONYMS = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function", "ipython"), "tool"),
}
_PROSE = 40  # characters from which a field is more than a label

#: The fields of which one is enough to give a record text.
TEXT_FIELDS = frozenset((*_CHATS, *_TEXTS, *_LONE_TEXTS, *_QUESTIONS, *_ANSWERS))

Fields = dict[str, Any]


class OddRecordError(Exception):
    """A record that cannot be used. The message continues its place: "line 3 ..."."""


@dataclass
class Example:
    content: str | Conversation
    #: Each a file's name, a URL, encoded bytes or a picture.
    images: list[Any] = field(default_factory=list)
    #: The prose of the fields that the layout has no use for.
    unread: dict[str, list[str]] = field(default_factory=dict)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(_fields(value))


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def header_rank(names: list[str]) -> int:
    """How sure it is that these name the columns of a layout. A lone word such as `summary` may be a table's title."""
    known = TEXT_FIELDS.intersection(names)
    return 2 if known and (sum(map(bool, names)) > 1 or known.intersection((*_TEXTS, *_CHATS))) else len(known)


def read_record(record: Any) -> Example:
    if isinstance(record, str):
        return Example(record)
    if not (isinstance(record, dict) or is_chat(record)):
        raise OddRecordError("has no text")
    fields = _fields(record) if isinstance(record, dict) else {"messages": record}
    for key in ("request", "body", "input"):  # logs and batches wrap the request
        if isinstance(fields.get(key), dict) and TEXT_FIELDS & fields[key].keys():
            fields = _fields(fields.pop(key)) | fields
    images = _listed(_take(fields, _IMAGES))
    content = _content(fields, images)
    if content is None:
        if any(str(key).strip().lower() in TEXT_FIELDS and not value for key, value in dict(record).items()):
            return Example("")
        raise OddRecordError(f"has no text in its fields ({', '.join(list(fields)[:8])})")
    images = [_image(image) for image in images if image]
    if images:
        content = content if isinstance(content, Conversation) else Conversation(_exchange("", content))
        for message in content.messages:
            message["content"] = message["content"].replace("<image>", "")
    return Example(content, images, {key: prose for key, value in fields.items() if (prose := list(_prose(value)))})


def _content(fields: Fields, images: list[Any]) -> str | Conversation | None:
    """Takes what it uses out of `fields`, and adds the images that messages name to `images`."""
    chat = next((key for key in _CHATS if isinstance(_decoded(fields.get(key)), list)), None)
    messages = _messages(_decoded(fields.pop(chat)), images) if chat else []
    if not messages:
        if text := _text(_take(fields, [key for key in _TEXTS if isinstance(fields.get(key), str | list)])):
            return text
        messages = _asked_and_answered(fields, images)
    elif messages[-1]["role"] != "assistant":
        messages += _answer(_take(fields, (*_ANSWERS, "choices")), images)
    if not messages:
        written_out = [key for key in _CHATS if isinstance(fields.get(key), str) and fields[key][:2] != "[{"]
        return _text(_take(fields, (*_LONE_TEXTS, *written_out, *_ANSWERS))) or None
    if isinstance(history := _decoded(fields.get("history")), list):
        messages[:0] = _messages(history, images)
        del fields["history"]
    if messages[0]["role"] != "system" and (system := _text(_take(fields, _SYSTEM))):
        messages.insert(0, {"role": "system", "content": system})
    tools = map(_decoded, _listed(_decoded(_take(fields, ("tools", "functions")))))
    return Conversation(messages, [{"type": "function", "function": _function(tool, "tool")} for tool in tools])


def _asked_and_answered(fields: Fields, images: list[Any]) -> list[Message]:
    questions, answers = ([key for key in keys if key in fields] for keys in (_QUESTIONS, _ANSWERS))
    pairs = [*(pair for pair in _PAIRS if fields.keys() >= set(pair)), *product(questions, answers)]
    question, answer = next(((q, a) for q, a in pairs if fields[q] or fields[a]), (None, None))
    asked = _decoded(fields.pop(question) if question else _take(fields, questions), chat=True)
    answered = _answer(fields.pop(answer) if answer else None, images) if answer else []
    if not answered and (whole := next((key for key in answers if is_chat(_decoded(fields[key]))), None)):
        answered = _answer(fields.pop(whole), images)
    if answered and answered[0]["role"] in ("system", "user"):  # a preferred answer often repeats its prompt
        return answered
    if answered and (reasoning := _text(_take(fields, (*REASONING_KEYS, "solution", "rationale")))):
        answered[-1] = dict.fromkeys(REASONING_KEYS, reasoning) | answered[-1]
    if is_chat(asked):
        return _messages(asked, images) + answered
    if asked is None:
        return answered
    if _is_parts(asked := _decoded_parts(asked)):
        asked = _message({"role": "user", "content": asked}, images)["content"]
    asked = "\n".join([_text(asked), *(_text(fields.pop(key)) for key in _CONTEXT if fields.get(key))])
    return [{"role": "user", "content": asked.strip()}, *answered]


def _answer(value: Any, images: list[Any]) -> list[Message]:
    """From text, messages, or an API's response."""
    value = _decoded(value, chat=True)
    for key in ("body", "choices", "message"):
        first = value[0] if isinstance(value, list) and value else value
        value = first[key] if isinstance(first, dict) and key in first else value
    if is_turn(value) or is_chat(value):
        return _messages(_listed(value), images)
    if _is_parts(value := _decoded_parts(value)):
        return [_message({"role": "assistant", "content": value}, images)]
    return [] if value is None else [{"role": "assistant", "content": _text(value)}]


def _messages(turns: list[Any], images: list[Any]) -> list[Message]:
    """Each of `turns` is a message, a question with its answer, or the text of the next speaker."""
    messages: list[Message] = []
    for turn in turns:
        if is_turn(decoded := _decoded(turn)):
            messages.append(_message(_fields(decoded), images))
        elif isinstance(turn, str):
            messages.append({"role": _ROLES[len(messages) % 2], "content": turn})
        elif isinstance(turn, list) and len(turn) == 2:
            messages += _exchange(*map(_text, turn))
        elif isinstance(turn, dict) and isinstance(exchange := _content(_fields(turn), images), Conversation):
            messages += exchange.messages
        else:
            raise OddRecordError("has a message without a role")
    return messages


def _message(turn: Fields, images: list[Any]) -> Message:
    written = str(_take(turn, ("role", "from")))
    role = unicodedata.normalize("NFKC", written).strip().lower()
    if (role := _SYNONYMS.get(role, role)) not in _ROLES:
        raise OddRecordError(f"has a message with the role {written!r}, which is none of {', '.join(_ROLES)}")
    content = _take(turn, ("content", "value", "text", "parts", "message"))
    calls = _listed(_decoded(_take(turn, ("tool_calls", "function_call"))))
    texts, reasoning = [], _text(_take(turn, REASONING_KEYS))
    for kind, value in _parts(content, role):
        if kind is Kind.IMAGE:
            images.append(value)
        elif kind is Kind.REASONING:
            reasoning += _text(value)
        elif kind is Kind.TOOL_CALL:
            calls += _listed(_decoded(value))
        elif kind is not Kind.OTHER:
            texts.append(_text(value))
    if content is None and not (calls or reasoning) and any(_prose(turn)):
        raise OddRecordError(f"has a message without content in its fields ({', '.join(turn)})")
    message = turn | {"role": role, "content": "".join(texts)}
    message |= dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else {}
    return message | ({"tool_calls": [_call(_decoded(call)) for call in calls]} if calls else {})


def _parts(content: Any, role: str) -> Iterator[MessagePart]:
    """A mapping that is no part is data, which a model reads and writes as JSON. Only a tool gives lists of such."""
    content = _decoded_parts(content)
    expects_part = _is_parts(content) or (isinstance(content, list) and role != "tool")
    for item in _listed(content):
        part = read_part(item, untyped=isinstance(content, list))
        if part and (expects_part or part.kind in (Kind.TEXT, Kind.TOOL_RESULT)):
            yield part
        elif expects_part and isinstance(item, dict) and not _text_field(item):
            fields = _fields(item)
            described = f"of the type {str(fields['type'])[:40]!r} " if "type" in fields else ""
            if fields:
                raise OddRecordError(f"has a part {described}without text in its fields ({', '.join(fields)[:80]})")
        else:
            yield MessagePart(Kind.TEXT, item)


def _decoded_parts(value: Any) -> Any:
    """A cell or a column of strings holds typed parts as JSON."""
    decoded = _decoded(value)
    has_text = _is_parts(decoded) and any((part := read_part(item)) and part.kind is Kind.TEXT for item in decoded)
    return decoded if has_text else value


def _is_parts(value: Any) -> bool:
    """Whether a list is of typed parts. One of files alone may as well be data, such as a folder's listing."""
    parts = [read_part(item) for item in value] if isinstance(value, list) else []
    return all(parts) and any(part and part.kind is not Kind.OTHER for part in parts)


def _text_field(value: dict[Any, Any]) -> str | None:
    """The field that holds a mapping's text, if it has one."""
    return next((key for key in (*_TEXTS, "parts") if key in value), None)


def _call(call: Any) -> dict[str, Any]:
    function = _function(call, "tool call")
    arguments = _decoded(function.get("arguments") or function.get("parameters") or {})
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(value: Any, what: str) -> dict[str, Any]:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise OddRecordError(f"has a {what} without a name")
    return function


def _image(image: Any) -> Any:
    if not isinstance(image, dict):
        return image
    return f"data:;base64,{image['data']}" if "data" in image else _take(dict(image), ("bytes", "path", "url"))


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _fields(record: dict[Any, Any]) -> Fields:
    return {str(key).strip().lower(): value for key, value in record.items() if value is not None}


def _take(fields: Fields, keys: Any) -> Any:
    """Remove these keys up to the first that holds something, and give that."""
    return next((value for key in keys if (value := fields.pop(key, None)) not in (None, "", [])), None)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def _decoded(value: Any, *, chat: bool = False) -> Any:
    """A cell or a logged call holds JSON, or a list as pandas prints it. With `chat`, other values stay text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            decoded = ast.literal_eval(value) if value.startswith("[{'") else json.loads(value)
            return decoded if not chat or is_chat(decoded) else value
    return value


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if (part := read_part(value)) and part.kind in (Kind.TEXT, Kind.REASONING, Kind.TOOL_RESULT):
        return _text(part.value)
    if isinstance(value, list):
        if _is_parts(value):
            value = [item for item in value if (part := read_part(item)) and part.kind not in (Kind.IMAGE, Kind.OTHER)]
        return ("\n" if all(isinstance(item, str) for item in value) else "").join(map(_text, value))
    if isinstance(value, dict) and (key := _text_field(value)):
        return _text(value[key])
    return json.dumps(value, ensure_ascii=False, default=str)


def _prose(value: Any) -> Iterator[str]:
    if isinstance(value, str) and len(value) >= _PROSE and (" " in value or not value.isascii()):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _prose(item)
