"""`bitwright generate`: a look at what a quantized model says, without its runtime."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from pydantic import BaseModel

from bitwright.backend.resources import Resources
from bitwright.errors import BitwrightError
from bitwright.model.run.generate import Decoder
from bitwright.model.run.resident import Form, Holding, resident
from bitwright.pipeline.source import Source, open_decoded
from bitwright.progress import Reporter
from bitwright.sizes import format_size
from bitwright.store.locate import Location
from bitwright.text.chat import Chat, ChatError
from bitwright.text.tokenizer import Tokenizer
from bitwright.textfiles import well_formed


class Generation(BaseModel):
    """A model's answer, with its length in tokens."""

    text: str
    tokens: int
    #: Whether the model ended its answer, rather than reaching `max_tokens`.
    finished: bool


class _Sampling(NamedTuple):
    max_tokens: int
    temperature: float
    seed: int


@torch.no_grad()
def generate(
    artifact: Location,
    prompt: str,
    *,
    max_tokens: int = 128,
    temperature: float = 0.0,
    raw: bool = False,
    seed: int = 0,
    device: str | None = None,
    llama_cpp: Location | None = None,
    on_text: Callable[[str], None] | None = None,
    reporter: Reporter | None = None,
) -> Generation:
    """Answer a prompt with a model in any readable format, decoded to float32. It is too slow for serving.

    Args:
        raw: Continue the prompt as it is, without the chat template.
        on_text: Receives the answer piece by piece.
    """
    if not prompt or max_tokens < 1 or not 0 <= temperature < math.inf or not 0 <= seed < 2**63:
        raise BitwrightError("Give a --prompt, a --max-tokens of 1 or more, and no negative --temperature or --seed.")
    resources = Resources.of(device, None)
    sampling = _Sampling(max_tokens, temperature, seed)
    with open_decoded(artifact, reporter or Reporter(), resources, "not used to generate", llama_cpp) as source:
        if source.inventory.readout:
            raise BitwrightError(f"{source.name} does not generate text. Try it with `bitwright compare`.")
        return _answer(source, prompt, raw, sampling, on_text)


def _answer(
    source: Source, prompt: str, raw: bool, sampling: _Sampling, on_text: Callable[[str], None] | None
) -> Generation:
    max_tokens, temperature, seed = sampling
    needed = 4 * source.inventory.parameters
    memory = source.resources.memory
    if needed > memory:
        raise BitwrightError(
            f"Decoded, {source.name} takes {format_size(needed)}, and there is {format_size(memory)}. "
            "Run it in its own runtime; `bitwright compare` works at any size."
        )
    tokenizer = source.tokenizer
    ids = _prompt_ids(tokenizer, prompt, raw)
    answer: list[int] = []
    shown = ""
    finished = False
    with source.resources.claimed(needed, ""), resident(source.model, Holding(Form.FLOAT32)):
        decoder = Decoder(source.model, len(ids) + max_tokens, temperature, torch.Generator().manual_seed(seed))
        while len(answer) < max_tokens and not finished:
            ids = decoder.step(torch.tensor([ids]))
            finished = ids[0] in tokenizer.stops
            if not finished:
                answer += ids
            text = tokenizer.backend.decode(answer, skip_special_tokens=True)
            is_last = finished or len(answer) == max_tokens
            if on_text and (is_last or not text.endswith("\ufffd")):  # A character may take several tokens.
                on_text(text[len(shown) :])
                shown = text
    return Generation(text=text, tokens=len(answer), finished=finished)


def _prompt_ids(tokenizer: Tokenizer, prompt: str, raw: bool) -> list[int]:
    """Tokenize the prompt, within the model's chat template unless it is to be `raw` or there is none."""
    uses_template = tokenizer.can_chat and not raw
    try:
        text = well_formed(Chat(tokenizer.backend).ask(prompt) if uses_template else prompt)
    except ChatError as error:
        raise BitwrightError(f"Given the prompt, the chat template {error}. Use --raw to go without it.") from error
    opening = [] if uses_template else tokenizer.opening
    return [*opening, *tokenizer.encode(text).tolist()]
