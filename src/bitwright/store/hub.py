"""A model on the Hugging Face Hub, pinned to one commit."""

import re
from collections.abc import Iterable
from glob import escape
from pathlib import Path
from urllib.parse import quote

import httpx2
from huggingface_hub import constants, get_token
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from bitwright.errors import BitwrightError, UnreachableError
from bitwright.store.files import LocalStore, Span, Store, is_inside
from bitwright.store.http import HttpStore
from bitwright.store.staging import check_space
from bitwright.textfiles import parse_json_object


def open_hub(model_id: str, revision: str | None) -> Store:
    """Open a Hub model. Offline, or where the Hub cannot be reached, a copy in the Hub's cache serves."""
    try:
        if constants.is_offline_mode():
            raise UnreachableError(
                f"{model_id} is not a folder and is not in the Hub cache, and offline mode is on. "
                "Unset HF_HUB_OFFLINE, or name a local folder."
            )
        return HubStore(model_id, revision or "main")
    except UnreachableError:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(model_id, "config.json", revision=revision)
        if not isinstance(config, str):
            raise
        return LocalStore(Path(config).parent)


class HubStore(HttpStore):
    def __init__(self, model_id: str, revision: str) -> None:
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        super().__init__(constants.ENDPOINT, model_id, token)
        address = f"{constants.ENDPOINT}/api/models/{model_id}/revision/{quote(revision, safe='')}?blobs=true"
        answer = self._fetch(httpx2.URL(address), {}, lambda response: self._whole("its description", response))
        if answer is None:
            raise BitwrightError(
                f"{model_id} is not a folder, and the Hub has no such model at revision {revision!r}. "
                "Check the spelling; for a private model, run `hf auth login`."
            )
        info = parse_json_object(answer, f"The Hub's description of {model_id}")
        self.revision = str(info.get("sha"))
        if not re.fullmatch(r"[0-9a-f]{40}", self.revision):
            raise BitwrightError(f"The Hub named no commit for {model_id}. Check HF_ENDPOINT.")
        self._base = httpx2.URL(f"{constants.ENDPOINT}/{model_id}/resolve/{self.revision}")
        self._files = {entry["rfilename"]: entry for entry in info.get("siblings") or ()}

    def listing(self) -> list[str] | None:
        return sorted(name for name in self._files if "/" not in name and is_inside(name)) or None

    def read(self, file: str) -> bytes | None:
        return None if self._files and file not in self._files else super().read(file)

    def read_range(self, file: str, start: int, length: int, absent: tuple[int, ...] = (404,)) -> Span | None:
        return None if self._files and file not in self._files else super().read_range(file, start, length, absent)

    def sha256(self, file: str) -> str | None:
        digest = (self._files.get(file, {}).get("lfs") or {}).get("sha256")
        return digest if isinstance(digest, str) else None

    def on_disk(self, files: Iterable[str]) -> LocalStore:
        from huggingface_hub import snapshot_download, try_to_load_from_cache

        files = [file for file in files if file in self._files or not self._files]
        files += [file for file in self._files if file.startswith("additional_chat_templates/")]
        cached = [try_to_load_from_cache(self.name, file, revision=self.revision) for file in files]
        if all(isinstance(path, str) for path in cached):
            return LocalStore(Path(str(cached[0])).parent, self.name, self.revision)
        absent = (file for file, path in zip(files, cached, strict=False) if not isinstance(path, str))
        check_space({Path(constants.HF_HUB_CACHE): sum(self._sizes.get(file, 0) for file in absent)})
        try:
            folder = snapshot_download(self.name, revision=self.revision, allow_patterns=list(map(escape, files)))
        except (HfHubHTTPError, LocalEntryNotFoundError, httpx2.RequestError, OSError) as error:
            raise BitwrightError(
                f"Downloading {self.name} failed: {str(error).strip().splitlines()[0]}. "
                "Check the network and the free disk space, then run the command again to continue."
            ) from error
        return LocalStore(Path(str(folder)), self.name, self.revision)

    def _denied(self, url: httpx2.URL, status: int) -> str:
        return (
            f"{self.name} is not a folder, and the Hub denied access to it (HTTP {status}). Check the spelling; "
            "for a gated or private model, accept its terms on the Hub and run `hf auth login`."
        )
