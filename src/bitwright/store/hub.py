"""Open a folder of a model or a data set on the Hugging Face Hub, pinned to one commit.

The Hub's library downloads the files into its cache. The description of the repository comes through `HttpStore`,
because `HfApi.model_info` makes one request, and does not wait out a rate limit or try again.
"""

import logging
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
from huggingface_hub import constants, get_token

from bitwright.errors import BitwrightError, UnreachableError
from bitwright.store.files import LocalStore, Span, Store, is_inside
from bitwright.store.http import HttpStore
from bitwright.store.known_files import CARD_FILE, TEMPLATE_FOLDER
from bitwright.store.staging import check_space
from bitwright.textfiles import parse_json_object

_COMMIT = re.compile(r"[0-9a-f]{40}")
_CONCURRENT_DOWNLOADS = 8
_log = logging.getLogger("bitwright")


def open_hub(name: str, revision: str | None, kind: str = "model") -> Store:
    """Open owner/name, or a folder below it. Offline, or where the Hub cannot be reached, read the Hub's cache."""
    revision = revision or "main"
    offline = constants.is_offline_mode()
    try:
        if offline:
            raise UnreachableError(
                f"{name} is not a folder, the Hub cache does not have it at revision {revision!r}, and offline mode "
                "is on. Unset HF_HUB_OFFLINE, or name a local folder."
            )
        return HubStore(name, revision, kind)
    except UnreachableError as error:
        repository, folder = _split(name)
        cache = _cache(repository, kind)
        commit = _cached_commit(cache / "refs" / revision) or revision
        cached = cache / "snapshots" / commit / folder
        if cached.is_dir():
            if not offline:
                _log.warning(f"The Hub cannot be reached, so {name} is read from its cache.")
            return LocalStore(cached, name, commit)
        other_commits = sorted(path.name for path in cache.glob("snapshots/*") if (path / folder).is_dir())
        if other_commits:
            raise UnreachableError(f"{error} The cache has {name}@{other_commits[0]}.") from error
        raise


def _split(name: str) -> tuple[str, str]:
    """Split owner/name/folder into the repository and the folder in it, which may be empty."""
    parts = name.split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def _cache(repository: str, kind: str) -> Path:
    """Return a repository's folder in the Hub's cache."""
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=repository, repo_type=kind)


def _cached_commit(ref: Path) -> str | None:
    return ref.read_text(encoding="utf-8").strip() if ref.is_file() else None


class HubStore(HttpStore):
    """This store reads a folder of a repository at the commit that its revision had when it was opened."""

    _absent_once_open = (404,)  # Anyone may read the description of a gated model, so a 403 is a denial.
    is_immutable = True

    def __init__(self, name: str, revision: str, kind: str) -> None:
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        super().__init__(constants.ENDPOINT, name, token)
        self._repository, folder = _split(name)
        self._kind = kind
        self._asked_revision = revision
        info = self._describe(name, revision, kind)
        self._commit = str(info.get("sha"))
        self.revision = self._commit
        if not _COMMIT.fullmatch(self._commit):
            raise BitwrightError(f"The Hub named no commit for {name}. Check HF_ENDPOINT.")
        self._prefix = f"{folder}/" if folder else ""
        page = f"{constants.ENDPOINT}/{'' if kind == 'model' else f'{kind}s/'}{self._repository}"
        self._base = httpx2.URL(f"{page}/resolve/{self._commit}/{quote(folder)}")
        entries = {entry["rfilename"]: entry for entry in info.get("siblings") or ()}
        self._files = {
            file.removeprefix(self._prefix): entry
            for file, entry in entries.items()
            if file.startswith(self._prefix) and is_inside(file)
        }
        if entries and not self._files:
            raise BitwrightError(f"{self._repository} has no folder {folder} on the Hub. Check the spelling.")

    def _describe(self, name: str, revision: str, kind: str) -> dict[str, Any]:
        """Ask the Hub for the revision's commit, and for its files with their sizes and hashes."""
        address = f"{constants.ENDPOINT}/api/{kind}s/{self._repository}/revision/{quote(revision, safe='')}?blobs=true"
        answer = self._fetch(httpx2.URL(address), {}, lambda response: self._whole("its description", response))
        if answer is None:
            raise BitwrightError(
                f"{name} is not a folder, and the Hub has no such {kind} at revision {revision!r}. "
                f"Check the spelling; for a private {kind}, run `hf auth login`."
            )
        return parse_json_object(answer, f"The Hub's description of {name}")

    def _is_absent(self, file: str) -> bool:
        """Return whether the listing rules a file out. A mirror may list no files at all."""
        return bool(self._files) and file not in self._files

    def all_files(self) -> list[str]:
        return sorted(self._files)

    def listing(self) -> list[str] | None:
        return sorted(name for name in self._files if "/" not in name) or None

    def read(self, file: str) -> bytes | None:
        return None if self._is_absent(file) else super().read(file)

    def read_range(self, file: str, start: int, length: int, absent: tuple[int, ...] = (404,)) -> Span | None:
        return None if self._is_absent(file) else super().read_range(file, start, length, absent)

    def sha256(self, file: str) -> str | None:
        digest = (self._files.get(file, {}).get("lfs") or {}).get("sha256")
        return digest if isinstance(digest, str) else None

    def downloads(self, files: Iterable[str]) -> dict[Path, int]:
        cache = _cache(self._repository, self._kind)
        absent = [file for file in files if not (cache / "snapshots" / self._commit / self._prefix / file).is_file()]
        nbytes = sum(self._files.get(file, {}).get("size") or self._sizes.get(file, 0) for file in absent)
        return {cache: nbytes} if absent else {}

    def on_disk(self, files: Iterable[str]) -> LocalStore:
        wanted = {file for file in files if not self._is_absent(file)}
        # With the card in the cache, a rerun offline still finds the licence.
        wanted |= {file for file in self._files if file == CARD_FILE or file.startswith(f"{TEMPLATE_FOLDER}/")}
        cache = _cache(self._repository, self._kind)
        folder = cache / "snapshots" / self._commit / self._prefix
        absent = sorted(file for file in wanted if not (folder / file).is_file())
        if absent:
            check_space(self.downloads(absent))
            with ThreadPoolExecutor(_CONCURRENT_DOWNLOADS) as pool:
                list(pool.map(self._download, absent))
        self._write_ref(cache)
        return LocalStore(folder, self.name, self.revision)

    def _write_ref(self, cache: Path) -> None:
        """Note in the cache which commit the revision names, since an offline run has no other way to find it.

        A download by commit leaves no ref. The library's `resolve_revision` writes one, but asks the Hub again, and
        so could name a newer commit than the one that was downloaded.
        """
        ref = cache / "refs" / self._asked_revision
        if is_inside(self._asked_revision) and self._commit not in (self._asked_revision, _cached_commit(ref)):
            with suppress(OSError):  # A shared cache may be read-only.
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self._commit, encoding="utf-8")

    def _download(self, file: str) -> None:
        """Download one file into the cache. `snapshot_download` would wait without end for a silent server."""
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(self._repository, self._prefix + file, repo_type=self._kind, revision=self._commit)
        except Exception as error:  # The library raises the errors of Xet, and of httpx or httpx2 by its release.
            cause = error.__cause__ or error  # The library wraps the server's answer in a cache miss.
            reason = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
            raise BitwrightError(
                f"Downloading {file} of {self.name} failed: {reason}. "
                "Check the network and the free disk space, then run the command again to continue."
            ) from error

    def _denied(self, url: httpx2.URL, status: int) -> str:
        return (
            f"{self.name} is not a folder, and the Hub denied access to it (HTTP {status}). Check the spelling; "
            f"for a gated or private {self._kind}, accept its terms on the Hub and run `hf auth login`."
        )
