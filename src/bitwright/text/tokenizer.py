"""A checkpoint's tokenizer, loaded without running its code."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from bitwright.errors import BitwrightError
from bitwright.model.graph.settings import setting
from bitwright.model.weights.inventory import Inventory
from bitwright.store.layout import Checkpoint
from bitwright.store.side_files import GENERATION_CONFIG, TOKENIZER_CONFIG, plain_side_files, side_settings, token_ids
from bitwright.text.template import Turns, turns_of
from bitwright.textfiles import write_json

_SAMPLE = "It's x = [\n    1,\n    22,\n]  # getURL()\n\n1. Café 12345.5 中文 жук"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
_REMEDY = "Copy the tokenizer files of the original model into its folder."


def _load(loader: Any, folder: Path, name: str) -> Any:
    try:
        return loader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001, RUF100 - the tokenizers library raises a bare Exception
        reason = " ".join(str(error).split())
        if loader is AutoTokenizer and (folder / "tokenizer.model").exists():  # The error is the last reader's.
            reason = f"sentencepiece cannot read its tokenizer.model, and nor can other readers ({reason})"
        raise BitwrightError(f"The tokenizer of {name} does not load: {reason}. {_REMEDY}") from error


class Tokenizer:
    """A Transformers tokenizer, its `backend`, with what the checkpoint's other files say about its tokens."""

    def __init__(self, checkpoint: Checkpoint, inventory: Inventory) -> None:
        if not checkpoint.has_tokenizer:
            raise BitwrightError(f"{checkpoint.store.name} has no tokenizer. {_REMEDY}")
        with plain_side_files(checkpoint) as location:
            folder = Path(location)
            # A model's own class rebuilds the tokenizer, and may drop steps that tokenizer.json has.
            loader = PreTrainedTokenizerFast if (folder / "tokenizer.json").exists() else AutoTokenizer
            self.backend: Any = _load(loader, folder, checkpoint.store.name)
            self._generation = side_settings(folder, GENERATION_CONFIG)
            self._settings = side_settings(folder, TOKENIZER_CONFIG)
            named = side_settings(folder, "special_tokens_map.json")
        self._checkpoint = checkpoint
        self._config = checkpoint.config
        self._embeddings = inventory.vocabulary
        #: Whether its model generates text, so that stop tokens and chats matter.
        self.generates = inventory.readout is None
        #: The tokens that are found in text before it is split.
        self.added: dict[str, int] = {str(token): i for i, token in self.backend.added_tokens_decoder.items()}
        for key in ("bos_token", "eos_token"):
            if getattr(self.backend, key) is None and key not in self._settings:
                setattr(self.backend, key, self._named_elsewhere(key, named.get(key)))

    def _named_elsewhere(self, key: str, entry: Any) -> str | None:
        """Find a special token by its entry in special_tokens_map.json, or else by its id in a config."""
        name = entry.get("content") if isinstance(entry, dict) else entry
        ids = token_ids(f"{key}_id", self._generation, self._config, self._config.get("text_config"))
        found = [token for token, index in self.added.items() if (token == name if name else index in ids[:1])]
        return next(iter(found), None)

    @cached_property
    def stops(self) -> list[int]:
        """The tokens that end an answer."""
        stated = token_ids("eos_token_id", self._generation)
        others = token_ids("eos_token_id", self._config, self._config.get("text_config"))
        # Beside generation_config.json, config.json may hold its class's default, which is an ordinary token.
        stated += [index for index in others if not stated or index in self.added.values()]
        ends = [i for i in (self.backend.eos_token_id, *stated) if i is not None and i < self._embeddings]
        specials = {token: index for token, index in self.added.items() if token.strip() and index < self._embeddings}
        missed = self.turns.missed_stop(specials, self.backend.convert_ids_to_tokens(ends))
        if missed:
            ends.append(specials[missed])
        return list(dict.fromkeys(ends))

    @property
    def template(self) -> str | None:
        """The chat template, or the default among several."""
        template = self.backend.chat_template
        return template.get("default") if isinstance(template, dict) else template or None

    @property
    def turns(self) -> Turns:
        """The text that the chat template puts around messages."""
        bos = self.backend.bos_token or ""
        eos = self.backend.eos_token or ""
        return turns_of(self.template, bos, eos) if self.template else Turns()

    @property
    def overruled(self) -> list[str]:
        """The settings of tokenizer_config.json that say otherwise than tokenizer.json."""
        done = {"add_bos_token": bool(self.opening), "add_eos_token": bool(self.closing)}
        return [key for key, value in done.items() if self._settings.get(key) is (not value)]

    def describe(self) -> dict[str, Any]:
        """Return the tokenizer as tokenizer.json describes it."""
        if not hasattr(self.backend, "backend_tokenizer"):
            raise BitwrightError(
                f"This format cannot hold a {type(self.backend).__name__}. Add a tokenizer.json, or use --to mlx."
            )
        return dict(json.loads(self.backend.backend_tokenizer.to_str()))

    def complete_stops(self, folder: Path) -> list[int]:
        """Add to an output's generation config the stop ids that runtimes would miss, and return them.

        mlx-lm and vLLM take stop ids only from the tokenizer and from one config.
        """
        read = token_ids("eos_token_id", self._generation) or token_ids("eos_token_id", self._config)
        if others := [index for index in self.stops if index not in (self.backend.eos_token_id, *read)]:
            ids = {key: setting(self._config, key) for key in ("bos_token_id", "pad_token_id")}
            write_json(folder / GENERATION_CONFIG, (self._generation or ids) | {"eos_token_id": self.stops})
        return others

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary, the template and the opening tokens.

        Text that the model wrote is saved under this hash, so its recipe must not change.
        """
        vocabulary = self._auto_tokenizer().get_vocab()  # That class may add default tokens.
        described = [sorted(vocabulary.items()), self.backend.chat_template, self.opening]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def class_differs(self) -> bool:
        """Return whether AutoTokenizer gives a sample other tokens than tokenizer.json does."""
        return not self._splits_alike(self._auto_tokenizer())

    def _splits_alike(self, other: Any) -> bool:
        return bool(other(_SAMPLE, verbose=False).input_ids == self.backend(_SAMPLE, verbose=False).input_ids)

    def name_generic_class(self, folder: Path) -> bool:
        """Make AutoTokenizer follow the tokenizer.json of an output, and return whether that worked.

        It does not for the model types whose class Transformers chooses whatever is named. Then nothing is changed.
        """
        file = folder / TOKENIZER_CONFIG
        original = file.read_bytes() if file.exists() else None
        settings = side_settings(folder, TOKENIZER_CONFIG)
        write_json(file, self._class_defaults() | settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
        with suppress(BitwrightError):
            if self._splits_alike(_load(AutoTokenizer, folder, "")):
                return True
        if original is None:
            file.unlink()
        else:
            file.write_bytes(original)
        return False

    def _class_defaults(self) -> dict[str, Any]:
        """Return what the named class supplies where the files are silent, and the generic class would not."""
        named = self._auto_tokenizer()
        vocabulary = self.backend.get_vocab()
        tokens = {key: getattr(self.backend, key) or getattr(named, key) for key in _SPECIAL_TOKENS}
        known = {key: token for key, token in tokens.items() if token in vocabulary}
        return known | {"model_input_names": named.model_input_names, "padding_side": named.padding_side}

    def _auto_tokenizer(self) -> Any:
        """Load the tokenizer as runtimes do, unless that needs the checkpoint's code."""
        with plain_side_files(self._checkpoint) as folder, suppress(BitwrightError):
            return _load(AutoTokenizer, Path(folder), "")
        return self.backend

    @property
    def can_chat(self) -> bool:
        """Whether there is a chat template."""
        return bool(self.backend.chat_template)

    @property
    def opening(self) -> list[int]:
        """The tokens that this tokenizer puts before every document."""
        return self._around[0]

    @property
    def closing(self) -> list[int]:
        """The tokens that this tokenizer puts after every document."""
        return self._around[1]

    @cached_property
    def _around(self) -> tuple[list[int], list[int]]:
        bare = self.backend("a", add_special_tokens=False).input_ids
        whole = self.backend("a", add_special_tokens=True).input_ids
        start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        return whole[:start], whole[start + len(bare) :]

    @property
    def vocabulary(self) -> dict[int, str]:
        """The tokens by id."""
        return {index: token for token, index in self.backend.get_vocab().items()}

    def agrees_with(self, theirs: dict[int, str]) -> bool:
        """Return whether the ids that both have mean the same. One may have gained a padding token."""
        ours = self.vocabulary
        return all(ours[i] == theirs[i] for i in ours.keys() & theirs.keys())

    def encode(self, text: str) -> Tensor:
        """Return a text's token ids [tokens], without the opening and closing tokens."""
        ids = torch.tensor(self.backend(text, add_special_tokens=False, verbose=False).input_ids, dtype=torch.long)
        self._check_ids(ids)
        return ids

    def encode_example(self, texts: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return the ids of one text or of a pair, with the tokens around them, and each one's token type."""
        encoded = self.backend(*([text] for text in texts), return_token_type_ids=True, verbose=False)
        self._check_ids(torch.tensor(encoded.input_ids[0]))
        return encoded.input_ids[0], encoded.token_type_ids[0]

    @cached_property
    def gives_token_types(self) -> bool:
        """Whether the tokenizer, as runtimes load it, gives a pair's second text a token type of its own."""
        return any(self._auto_tokenizer()("a", "b").get("token_type_ids", ()))

    def _check_ids(self, ids: Tensor) -> None:
        if len(ids) and int(ids.max()) >= self._embeddings:
            raise BitwrightError(
                f"The tokenizer gives token {int(ids.max())}, but the model has {self._embeddings} embeddings. "
                "Use the tokenizer that belongs to these weights."
            )
