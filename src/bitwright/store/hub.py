"""A folder of a model or a data set on the Hugging Face Hub, pinned to one commit."""

import logging
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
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
    """Open owner/name, or a folder below it. Offline, or where the Hub cannot be reached, its cache serves."""
    revision, offline = revision or "main", constants.is_offline_mode()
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
        if (cached := cache / "snapshots" / commit / folder).is_dir():
            if not offline:
                _log.warning(f"The Hub cannot be reached, so {name} is read from its cache.")
            return LocalStore(cached, name, commit)
        if others := sorted(path.name for path in cache.glob("snapshots/*") if (path / folder).is_dir()):
            raise UnreachableError(f"{error} The cache has {name}@{others[0]}.") from error
        raise


def _split(name: str) -> tuple[str, str]:
    """The repository, and the folder in it."""
    parts = name.split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def _cache(repository: str, kind: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"{kind}s--{repository.replace('/', '--')}"


def _cached_commit(ref: Path) -> str | None:
    return ref.read_text(encoding="utf-8").strip() if ref.is_file() else None


class HubStore(HttpStore):
    _absent_once_open = (404,)  # anyone may read the description of a gated model
    is_immutable = True

    def __init__(self, name: str, revision: str, kind: str) -> None:
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        super().__init__(constants.ENDPOINT, name, token)
        (self._repository, folder), self._kind, self._asked = _split(name), kind, revision
        address = f"{constants.ENDPOINT}/api/{kind}s/{self._repository}/revision/{quote(revision, safe='')}?blobs=true"
        answer = self._fetch(httpx2.URL(address), {}, lambda response: self._whole("its description", response))
        if answer is None:
            raise BitwrightError(
                f"{name} is not a folder, and the Hub has no such {kind} at revision {revision!r}. "
                f"Check the spelling; for a private {kind}, run `hf auth login`."
            )
        info = parse_json_object(answer, f"The Hub's description of {name}")
        self.revision = self._commit = str(info.get("sha"))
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

    def all_files(self) -> list[str]:
        return sorted(self._files)

    def listing(self) -> list[str] | None:
        return sorted(name for name in self._files if "/" not in name) or None

    def read(self, file: str) -> bytes | None:
        return None if self._files and file not in self._files else super().read(file)

    def read_range(self, file: str, start: int, length: int, absent: tuple[int, ...] = (404,)) -> Span | None:
        return None if self._files and file not in self._files else super().read_range(file, start, length, absent)

    def sha256(self, file: str) -> str | None:
        digest = (self._files.get(file, {}).get("lfs") or {}).get("sha256")
        return digest if isinstance(digest, str) else None

    def downloads(self, files: Iterable[str]) -> dict[Path, int]:
        cache = _cache(self._repository, self._kind)
        absent = [file for file in files if not (cache / "snapshots" / self._commit / self._prefix / file).is_file()]
        nbytes = sum(self._files.get(file, {}).get("size") or self._sizes.get(file, 0) for file in absent)
        return {cache: nbytes} if absent else {}

    def on_disk(self, files: Iterable[str]) -> LocalStore:
        wanted = {file for file in files if file in self._files or not self._files}
        # With the card in the cache, a rerun offline still finds the licence.
        wanted |= {file for file in self._files if file == CARD_FILE or file.startswith(f"{TEMPLATE_FOLDER}/")}
        cache = _cache(self._repository, self._kind)
        folder = cache / "snapshots" / self._commit / self._prefix
        if absent := sorted(file for file in wanted if not (folder / file).is_file()):
            check_space(self.downloads(absent))
            with ThreadPoolExecutor(_CONCURRENT_DOWNLOADS) as pool:
                list(pool.map(self._download, absent))
        ref = cache / "refs" / self._asked
        if is_inside(self._asked) and self._commit not in (self._asked, _cached_commit(ref)):
            # A download by commit leaves no ref, and offline the ref is the only way to it.
            with suppress(OSError):  # a shared cache may be read-only
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self._commit, encoding="utf-8")
        return LocalStore(folder, self.name, self.revision)

    def _download(self, file: str) -> None:
        """Not by `snapshot_download`, which waits without end for a silent server."""
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(self._repository, self._prefix + file, repo_type=self._kind, revision=self._commit)
        except Exception as error:  # those of httpx or httpx2, by its release, and of Xet
            cause = error.__cause__ or error  # whatever the server said is reported as a miss in the cache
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
