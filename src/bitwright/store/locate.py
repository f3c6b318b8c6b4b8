"""Open the store that a path, a Hub id or a URL names."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bitwright.errors import BitwrightError
from bitwright.store.files import Store
from bitwright.store.watched import WatchedStore

Location = str | os.PathLike[str]

HUB_ID = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(\S+))?", re.ASCII)
#: People put this before an id, as Ollama and a browser do.
HUB_HOST = re.compile(r"^(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)
_HUB_FOLDER = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95}(?:/\w[\w.+-]*)+)/?(?:@(\S+))?", re.ASCII)
#: The revision may follow the repository or the file.
_HUB_FILE = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(?P<early>@[^/]+)?/(?P<file>.+?)(?P<late>@[^/]+)?")


def is_url(text: str) -> bool:
    """Return whether a location is an HTTP or HTTPS URL."""
    return text.lower().startswith(("http://", "https://"))


def without_revision(text: str) -> str:
    """Return a Hub id or a URL up to the model's own name: without a revision, a query or a closing slash."""
    if is_url(text):
        return re.sub(r"/(?:tree|resolve|blob)/[\w.-]+", "", urlsplit(text).path).rstrip("/")
    return text.partition("@")[0].rstrip("/")


def hub_name(text: str) -> tuple[str, str | None] | None:
    """Return the name and revision on the Hub, or None if this is no such name or more likely a mistyped path."""
    text = HUB_HOST.sub("", text)
    found = HUB_ID.fullmatch(text)
    if not found and not os.path.isdir(text.partition("/")[0]):  # noqa: PTH112
        found = _HUB_FOLDER.fullmatch(text)
    return (found[1], found[2]) if found else None


def open_store(model: Location) -> Store:
    """Open a folder, a Hub id with an optional `/folder` and `@revision`, or the URL of a folder."""
    text = os.fspath(model)
    if is_url(text):
        return _open_url(text)
    path = Path(text).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, this survives an over-long name
        return WatchedStore(path)
    if os.path.exists(path):  # noqa: PTH110
        raise BitwrightError(f"{text} is a file. Name the folder that holds config.json and the weights.")
    found = hub_name(text) if isinstance(model, str) else None
    if not found:
        raise BitwrightError(f"{text} is not a folder. Check the path, or name a Hub model as owner/name.")
    from bitwright.store.hub import open_hub

    return open_hub(*found)


def file_name(text: str) -> str:
    """Return a location without a URL's query or a closing revision, so that it ends as its file's name does."""
    if is_url(text):
        return text.partition("?")[0]
    return text if os.path.lexists(text) else re.sub(r"@[^/]+$", "", text)


def open_file(text: str) -> tuple[Store, str]:
    """Return the store that holds a file, and its name there. It is a path, a URL, or owner/name/file on the Hub."""
    if is_url(text):
        address, _, query = text.removesuffix("?download=true").partition("?")
        folder, _, file = address.rpartition("/")
        return open_store(f"{folder}?{query}" if query else folder), unquote(file)
    path = Path(text).expanduser()
    if not os.path.isdir(path.parent) and (on_hub := _HUB_FILE.fullmatch(HUB_HOST.sub("", text))):  # noqa: PTH112
        return open_store(on_hub["repository"] + (on_hub["early"] or on_hub["late"] or "")), on_hub["file"]
    return open_store(path.parent), path.name


def _open_url(url: str) -> Store:
    """Open a page of the Hub as its repository, and any other URL as a folder on a web server."""
    from huggingface_hub import constants

    from bitwright.store.http import HttpStore
    from bitwright.store.hub import open_hub

    is_hubs_own = bool(HUB_HOST.match(url))
    page = re.fullmatch(
        rf"{re.escape(constants.ENDPOINT)}/([\w.-]+/[\w.-]+)(?:/(?:tree|resolve|blob)/([\w.-]+)((?:/\w[\w.+-]*)*))?/?",
        HUB_HOST.sub(f"{constants.ENDPOINT}/", url),
        re.ASCII,
    )
    if page:
        repository, revision, folder = page.groups()
        if revision or is_hubs_own:
            return open_hub(repository + (folder or ""), revision)
    return HttpStore(url)
