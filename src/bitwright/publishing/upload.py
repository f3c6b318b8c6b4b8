"""Compare a listing with its repository, and upload what that lacks, through `huggingface_hub`.

Each file of weights is a commit of its own, so an interrupted upload loses at most one file's work. The card comes
last. Nothing is ever deleted.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Literal, NamedTuple

from huggingface_hub import CommitOperationAdd, HfApi, constants
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from bitwright.allocate.plan import Record, load_record
from bitwright.errors import BitwrightError
from bitwright.formats.labels import CARD_FILE
from bitwright.progress import Reporter
from bitwright.publishing.listing import Listing, size_of
from bitwright.store.staging import OURS
from bitwright.textfiles import write_json

SENT_FILE = f"{OURS}published.json"
#: The Hub advises fewer than 100, since it must check them all within a minute.
_FILES_PER_COMMIT = 50
#: The Hub puts this file into every repository.
_HUBS_OWN = ".gitattributes"

Action = Literal["add", "replace", "keep"]


class Sent(Record):
    """What was uploaded from a folder. A file that is still so on the Hub may be brought up to date unasked."""

    kind: Literal["bitwright.published"] = "bitwright.published"
    version: int = 1
    #: By repository and path: the SHA-256 and the Git hash of each version.
    hashes: dict[str, dict[str, list[str]]] = {}  # noqa: RUF012 - pydantic copies it


class Remote(NamedTuple):
    """A repository as it is on the Hub."""

    commit: str | None
    is_private: bool
    #: By path: the SHA-256 of a large file, or the Git hash of a small one.
    hashes: dict[str, str]


class Upload:
    """The upload of one repository. Making it changes nothing, and refuses all that can be foreseen."""

    def __init__(
        self, repository: str, listing: Listing, folder: Path, reporter: Reporter, *, public: bool, overwrite: bool
    ) -> None:
        self.repository = repository
        self.listing = listing
        self._api = HfApi(endpoint=constants.ENDPOINT)
        self._sent_file = folder / SENT_FILE
        self._sent = load_record(Sent, self._sent_file) if self._sent_file.is_file() else Sent()
        self._reporter = reporter
        self._public = public
        self._remote = self._look()
        self._check_visibility()
        self._hashes: dict[str, list[str]] = {}
        with reporter.stage("Hashing the files", sum(map(size_of, listing.values()))) as advance:
            for name, content in listing.items():
                self._hashes[name] = _hashes_of(content)
                advance(size_of(content))
        self.actions = self._actions(self._remote.hashes if self._remote else {})
        if not overwrite:
            self._check_replaced()

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.repository}"

    def run(self) -> None:
        """Create the repository if there is none, and send each file that it lacks."""
        names = [name for name, action in self.actions.items() if action != "keep"]
        with self._asking(), disable_progress_bars():
            if not self._remote:
                self._api.create_repo(self.repository, private=not self._public)
            self._note_as_sent()
            commit = self._remote.commit if self._remote else None
            with self._reporter.stage("Uploading", sum(size_of(self.listing[name]) for name in names)) as advance:
                for batch in _commits(names):
                    commit = self._commit(batch, commit)
                    advance(sum(size_of(self.listing[name]) for name in batch))
            self._check_arrived()
            if self._public and self._remote and self._remote.is_private:
                self._api.update_repo_settings(self.repository, private=False)

    def _commit(self, names: list[str], parent: str | None) -> str:
        """Commit some files. The Hub refuses if another commit has followed `parent`, which could have those names."""
        operations = [CommitOperationAdd(name, self.listing[name]) for name in names]
        message = f"Add {names[0]}" if len(names) == 1 else f"Add {len(names)} files"
        return self._api.create_commit(self.repository, operations, commit_message=message, parent_commit=parent).oid

    def _look(self) -> Remote | None:
        with self._asking(), suppress(RepositoryNotFoundError):
            info = self._api.model_info(self.repository, timeout=60)
            entries = self._api.list_repo_tree(self.repository, recursive=True, revision=info.sha)
            files = (entry for entry in entries if isinstance(entry, RepoFile))
            hashes = {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}
            return Remote(info.sha, bool(info.private), hashes)
        return None

    def _actions(self, remote: Mapping[str, str]) -> dict[str, Action]:
        return {
            name: "add" if name not in remote else "keep" if remote[name] in hashes else "replace"
            for name, hashes in self._hashes.items()
        }

    def _check_visibility(self) -> None:
        if not self._remote:
            return
        if not self._remote.is_private and not self._public:
            raise BitwrightError(f"{self.repository} is public already. Add --public, or name another repository.")
        others = sorted(self._remote.hashes.keys() - {*self.listing, _HUBS_OWN})
        if self._remote.is_private and self._public and others:
            raise BitwrightError(
                f"--public would also show the other files of {self.repository}, such as {others[0]}. Drop it, or "
                "first make the repository public in its settings."
            )

    def _check_replaced(self) -> None:
        """Refuse to replace a file that was not sent from this folder, or that someone has changed since."""
        sent = self._sent.hashes.get(self.url, {})
        remote = self._remote.hashes if self._remote else {}
        replaced = (name for name, action in self.actions.items() if action == "replace")
        if others := [name for name in replaced if remote[name] not in sent.get(name, ())]:
            raise BitwrightError(
                f"{self.repository} has other files under these names: {', '.join(others)}. Name another repository, "
                "or add --overwrite to replace them."
            )

    def _note_as_sent(self) -> None:
        """Record the files before they are sent, so that a killed run knows them as its own."""
        sent = self._sent.hashes.setdefault(self.url, {})
        for name, hashes in self._hashes.items():
            sent[name] = list(dict.fromkeys([*sent.get(name, ()), *hashes]))
        partial = self._sent_file.with_suffix(".partial")
        try:
            write_json(partial, self._sent)
            partial.replace(self._sent_file)
        except OSError:
            self._reporter.notice(f"{self._sent_file} cannot be written, so a later change will need --overwrite.")

    def _check_arrived(self) -> None:
        """Look again, since the library leaves out whatever the repository's .gitignore names."""
        remote = self._look()
        actions = self._actions(remote.hashes if remote else {})
        if missing := [name for name, action in actions.items() if action != "keep"]:
            raise BitwrightError(
                f"{self.repository} did not take {', '.join(missing)}. Check its .gitignore, and publish again."
            )

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Turn whatever the library raises into one message."""
        try:
            yield
        except BitwrightError:
            raise
        except Exception as error:  # The library raises the errors of Xet, and of httpx or httpx2 by its release.
            if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
                raise BitwrightError(
                    f"The Hub did not let you write to {self.repository}. Run `hf auth login` with a token that may "
                    f"write there, and check the account's storage. It said: {_reason(error)}."
                ) from error
            raise BitwrightError(
                f"Publishing {self.repository} failed: {_reason(error)}. Run the same command again to continue."
            ) from error


def _reason(error: BaseException) -> str:
    said = getattr(error, "server_message", None) or str(error)
    return " ".join(said.split()).rstrip(".") or type(error).__name__


def _commits(names: list[str]) -> list[list[str]]:
    """Divide files into commits: each file of weights alone, and then the rest, with the card last."""
    alone = [name for name in names if name.endswith((".gguf", ".safetensors"))]  # Cactus has a file for each tensor.
    rest = sorted(set(names).difference(alone), key=lambda name: (name == CARD_FILE, name))
    batches = [rest[first : first + _FILES_PER_COMMIT] for first in range(0, len(rest), _FILES_PER_COMMIT)]
    return [*([name] for name in alone), *batches]


def _hashes_of(content: Path | bytes) -> list[str]:
    """Return both hashes by which the Hub may know a file."""
    digests = hashlib.sha256(), hashlib.sha1(b"blob %d\0" % size_of(content), usedforsecurity=False)
    with BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        while piece := file.read(1 << 24):
            for digest in digests:
                digest.update(piece)
    return [digest.hexdigest() for digest in digests]
