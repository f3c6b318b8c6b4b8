"""Upload an output or a ladder to the Hugging Face Hub."""

import os
from pathlib import Path

from huggingface_hub import constants, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from bitwright.allocate.plan import Record
from bitwright.errors import BitwrightError
from bitwright.progress import Reporter
from bitwright.publishing.listing import listing_of, size_of
from bitwright.publishing.outputs import read_outputs
from bitwright.publishing.upload import Action, Upload
from bitwright.store.locate import HUB_HOST


class PublishedFile(Record):
    """One file of a repository, and whether it was added, replaced, or there already."""

    path: str
    bytes: int
    action: Action


class Repository(Record):
    """One repository that was published, or that would be."""

    id: str
    url: str
    files: tuple[PublishedFile, ...]


class Published(Record):
    """The result of `publish`. A ladder that is not GGUF has a repository for each size."""

    repositories: tuple[Repository, ...]
    public: bool
    dry_run: bool


def publish(
    output: str | os.PathLike[str],
    repository: str,
    *,
    public: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    reporter: Reporter | None = None,
) -> Published:
    """Upload the files that Bitwright wrote to a folder, and complete their card. The same call resumes.

    Args:
        output: A folder that `quantize` or `convert` wrote, and that passed its checks.
        repository: The Hub id, as owner/name.
        public: Let anyone see the repository, which is otherwise private.
        dry_run: Only say what would be done.
        overwrite: Also replace files on the Hub that were not sent from this folder. None is ever deleted.
        reporter: Receives progress and notices.

    Raises:
        BitwrightError: The output must not be published, or the Hub refused it.
    """
    reporter = reporter or Reporter()
    repository = HUB_HOST.sub("", repository.strip()).removesuffix("/")
    outputs = {_valid_id(repository, one.suffix): one for one in read_outputs(Path(output).expanduser())}
    listings = {name: listing_of(one, name) for name, one in outputs.items()}
    if constants.is_offline_mode():
        raise BitwrightError("Offline mode is on, so the Hub cannot be asked. Unset HF_HUB_OFFLINE.")
    if not dry_run and not get_token():
        raise BitwrightError("Publishing needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
    uploads = [
        Upload(name, listings[name], one.folder, reporter, public=public, overwrite=overwrite)
        for name, one in outputs.items()
    ]
    if not dry_run:
        for upload in uploads:
            upload.run()
    return Published(repositories=tuple(map(_repository_of, uploads)), public=public, dry_run=dry_run)


def _valid_id(repository: str, suffix: str) -> str:
    try:
        validate_repo_id(repository)
        validate_repo_id(repository + suffix)
    except HFValidationError as error:
        raise BitwrightError(f"{repository!r} is not a Hub id. Write it as owner/name. {error}") from error
    if "/" not in repository:
        raise BitwrightError(f"{repository!r} lacks its owner. Write it as owner/{repository}.")
    return repository + suffix


def _repository_of(upload: Upload) -> Repository:
    files = (
        PublishedFile(path=name, bytes=size_of(upload.listing[name]), action=action)
        for name, action in sorted(upload.actions.items())
    )
    return Repository(id=upload.repository, url=upload.url, files=tuple(files))
