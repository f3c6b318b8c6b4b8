"""From what the user typed to a store."""

import os
import re
from pathlib import Path

from bitwright.errors import BitwrightError
from bitwright.store.files import Store
from bitwright.store.watched import WatchedStore

Location = str | os.PathLike[str]

HUB_ID = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(\S+))?", re.ASCII)
_HUB_FOLDER = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95}(?:/\w[\w.+-]*)+)/?(?:@(\S+))?", re.ASCII)


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def hub_name(text: str) -> tuple[str, str | None] | None:
    """The name and revision on the Hub, unless this is no such name, or more likely a mistyped path."""
    found = HUB_ID.fullmatch(text) or (not os.path.isdir(text.partition("/")[0]) and _HUB_FOLDER.fullmatch(text))  # noqa: PTH112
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
    if not isinstance(model, str) or not (found := hub_name(text)):
        raise BitwrightError(f"{text} is not a folder. Check the path, or name a Hub model as owner/name.")
    from bitwright.store.hub import open_hub

    return open_hub(*found)


def open_file(text: str) -> tuple[Store, str]:
    """The folder of a file that is named by path or URL, and its name there."""
    folder, _, file = text.rpartition("/")
    local = Path(text).expanduser()
    return (open_store(folder), file) if is_url(text) else (open_store(local.parent), local.name)


def _open_url(url: str) -> Store:
    from huggingface_hub import constants

    from bitwright.store.http import HttpStore
    from bitwright.store.hub import open_hub

    page = re.fullmatch(
        rf"{re.escape(constants.ENDPOINT)}/([\w.-]+/[\w.-]+)(?:/(?:tree|resolve|blob)/([\w.-]+)((?:/\w[\w.+-]*)*))?/?",
        url,
        re.ASCII,
    )
    on_hub = page and (page[2] or constants.ENDPOINT == "https://huggingface.co")
    return open_hub(page[1] + (page[3] or ""), page[2]) if page and on_hub else HttpStore(url)
