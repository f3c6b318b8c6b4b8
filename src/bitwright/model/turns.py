"""How a chat template opens a conversation and ends an answer, found without Transformers."""

import json
import re
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_SECONDS = 10

_QUESTION, _ANSWER, _NEXT = "first-question", "first-answer", "next-question"
_TURNS = (("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT))
_TRAINING_MARK = re.compile(r"\{%-?\s*(?:end)?generation\s*-?%\}")


class Turns(NamedTuple):
    """The text that a template puts around a short conversation. Empty where it rejects that."""

    start: str = ""
    #: After an answer: up to the next question, and where there is none.
    between: str = ""
    end: str = ""
    #: Why no conversation can be rendered, if so.
    fault: str | None = None

    def missed_stop(self, specials: Collection[str], stops: Collection[str]) -> str | None:
        """The special token that ends an answer, unless generation stops there."""
        between, end = self.between.lstrip(), self.end.lstrip()
        if any(stop in between or end.startswith(stop) for stop in stops if stop):
            return None
        return max((token for token in specials if token and between.startswith(token)), key=len, default=None)


@lru_cache(maxsize=8)
def turns_of(template: str, bos: str, eos: str) -> Turns:
    """A template is a stranger's program, and Jinja's sandbox does not limit its time. So it gets a process."""
    request = json.dumps([template, bos, eos]).encode()
    try:
        command = [sys.executable, "-P", __file__]
        done = subprocess.run(command, input=request, capture_output=True, timeout=MOST_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        return Turns(fault=f"it runs for over {MOST_SECONDS} seconds")
    except subprocess.CalledProcessError:
        return Turns()
    return Turns(*json.loads(done.stdout))


def _render(source: str, bos: str, eos: str) -> Turns:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {"bos_token": bos, "eos_token": eos, "strftime_now": str, "tools": None}
    try:
        template = environment.from_string(_TRAINING_MARK.sub("", source))
    except TemplateSyntaxError as error:
        return Turns(fault=f"line {error.lineno}: {error.message}")
    plain: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in _TURNS]
    parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in _TURNS]
    for messages in (plain, parts):
        with suppress(TemplateError, TypeError):
            longer, shorter = (template.render(messages=messages[:n], add_generation_prompt=False) for n in (3, 2))
            if _ANSWER in longer:
                between = longer.partition(_ANSWER)[2].partition(_NEXT)[0]
                return Turns(longer.partition(_QUESTION)[0], between, shorter.partition(_ANSWER)[2])
    return Turns()


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (1 << 28, 1 << 28))
    json.dump(_render(*json.load(sys.stdin)), sys.stdout)
