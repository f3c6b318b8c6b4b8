"""How a chat template opens a conversation and ends an answer, found without Transformers."""

import json
import re
import subprocess
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple

from jinja2 import Template, TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_SECONDS = 10
#: What templates are told that today is: a date that none of them holds as text.
PROMPT_DATE = date(2087, 11, 23)

#: Each message's role and text.
Chat = Sequence[tuple[str, str]]

_QUESTION = "first-question"
_ANSWER = "first-answer"
_NEXT = "next-question"
_TURNS = (("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT))
_TRAINING_MARK = re.compile(r"\{%-?\s*(?:end)?generation\s*-?%\}")


class Turns(NamedTuple):
    """The text that a template puts around a short conversation. Empty where it rejects that."""

    start: str = ""
    #: What lies between an answer and the next question.
    between: str = ""
    #: What follows the last answer.
    end: str = ""
    #: Why no conversation can be rendered, if so.
    fault: str | None = None

    def missed_stop(self, specials: Collection[str], stops: Collection[str]) -> str | None:
        """Return the special token that ends an answer, unless generation already stops there."""
        between = self.between.lstrip()
        end = self.end.lstrip()
        if any(stop in between or end.startswith(stop) for stop in stops if stop):
            return None
        return max((token for token in specials if token and between.startswith(token)), key=len, default=None)


@lru_cache(maxsize=8)
def turns_of(template: str, bos: str, eos: str) -> Turns:
    """Render a short conversation in a template, and return the text around its messages."""
    try:
        return Turns(*_run_apart("turns", template, bos, eos))
    except subprocess.TimeoutExpired:
        return Turns(fault=f"it runs for over {MOST_SECONDS} seconds")
    except subprocess.CalledProcessError:
        return Turns()


def prompts_of(template: str, bos: str, eos: str, chats: Sequence[Chat]) -> list[str]:
    """Return the text after which the model answers each chat. It is empty where the template rejects one."""
    try:
        return _run_apart("prompts", template, bos, eos, chats)
    except subprocess.SubprocessError:
        return [""] * len(chats)


def _run_apart(*request: object) -> list[Any]:
    """Render in another process. A template is a stranger's program, and Jinja's sandbox does not limit its time."""
    command = [sys.executable, "-P", __file__]
    given = json.dumps(request).encode()
    done = subprocess.run(command, input=given, capture_output=True, timeout=MOST_SECONDS, check=True)
    return list(json.loads(done.stdout))


def _compile(source: str, bos: str, eos: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {"bos_token": bos, "eos_token": eos, "strftime_now": PROMPT_DATE.strftime, "tools": None}
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **how: json.dumps(
        value, ensure_ascii=ensure_ascii, **how
    )
    return environment.from_string(_TRAINING_MARK.sub("", source))


def _layouts(chat: Chat) -> tuple[list[dict[str, Any]], ...]:
    """Return a chat's messages twice: with each content as a string, and as typed parts."""
    return (
        [{"role": role, "content": text} for role, text in chat],
        [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in chat],
    )


def _turns(source: str, bos: str, eos: str) -> Turns:
    try:
        template = _compile(source, bos, eos)
    except TemplateSyntaxError as error:
        return Turns(fault=f"line {error.lineno}: {error.message}")
    for messages in _layouts(_TURNS):
        with suppress(TemplateError, TypeError):
            longer = template.render(messages=messages, add_generation_prompt=False)
            shorter = template.render(messages=messages[:2], add_generation_prompt=False)
            if _ANSWER in longer:
                between = longer.partition(_ANSWER)[2].partition(_NEXT)[0]
                return Turns(longer.partition(_QUESTION)[0], between, shorter.partition(_ANSWER)[2])
    return Turns()


def _prompts(source: str, bos: str, eos: str, chats: Sequence[Chat]) -> list[str]:
    template = _compile(source, bos, eos)

    def prompt(chat: Chat) -> str:
        for messages in _layouts(chat):
            with suppress(TemplateError, TypeError):
                text = template.render(messages=messages, add_generation_prompt=True)
                if chat[-1][1] in text and "{'type': 'text'" not in text:
                    return text
        return ""

    return list(map(prompt, chats))


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (1 << 28, 1 << 28))
    asked, *arguments = json.load(sys.stdin)
    json.dump(_turns(*arguments) if asked == "turns" else _prompts(*arguments), sys.stdout)
