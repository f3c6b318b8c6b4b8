"""Turn a Modelfile into the files that `ollama run hf.co/…` reads from a repository in its place."""

import json
import re
from typing import Any

from bitwright.errors import BitwrightError

#: A line of a Modelfile: its instruction, and the rest, which may run over lines within triple quotes.
_INSTRUCTION = re.compile(r'^[ \t]*([A-Za-z]+)[ \t]+(""".*?"""|[^\n]*)', re.MULTILINE | re.DOTALL)


def hub_files(modelfile: str, origin: str) -> dict[str, str]:
    """Return the texts of `template`, `system` and `params`, for those that the Modelfile at `origin` sets."""
    files = {}
    parameters: dict[str, Any] = {}
    for instruction, rest in _INSTRUCTION.findall(modelfile):
        if instruction.lower() in ("template", "system"):
            files[instruction.lower()] = _unquoted(rest)
        elif instruction.lower() == "parameter":
            name, value = [*rest.split(maxsplit=1), "", ""][:2]
            if name == "stop":
                parameters.setdefault(name, []).append(_unquoted(value))
            else:
                parameters[name] = _number(name, _unquoted(value), origin)
    return files | ({"params": json.dumps(parameters, indent=2) + "\n"} if parameters else {})


def _unquoted(value: str) -> str:
    found = re.fullmatch(r'("""|")(.*)\1', value.strip(), re.DOTALL)
    return found[2] if found else value.strip()


def _number(name: str, value: str, origin: str) -> float:
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    try:
        return int(value) if value.removeprefix("-").isdecimal() else float(value)
    except ValueError:
        raise BitwrightError(f"In {origin}, the parameter {name} is {value!r}. Give it a number.") from None
