"""Find the package index that pip or uv would use, and make a client that reaches it as they would."""

import configparser
import netrc
import os
import ssl
import sys
import tomllib
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import httpx2

PYPI = "https://pypi.org/simple"

_INDEX_VARIABLES = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
#: A later section of pip's files overrides an earlier one.
_PIP_SECTIONS = ("global", "download", "install")


class IndexSettingsError(Exception):
    """A setting of the index, its certificate or its proxy cannot be used. The message never shows a password."""


def index_url() -> httpx2.URL:
    """Return the index's address, with any credentials: from the environment, pip's files or uv's, or else PyPI's."""
    from_environment = next(filter(None, map(os.environ.get, _INDEX_VARIABLES)), None)
    address = from_environment or _pip_setting("index-url") or _uv_index() or PYPI
    name, _, named_address = address.partition("=")
    if named_address and "/" not in name:  # uv allows NAME=URL
        address = named_address
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(address.strip().rstrip("/") + "/")
        if url.scheme in ("http", "https") and url.host:
            return url
    raise IndexSettingsError("pip's or uv's package index is no valid http or https URL (PIP_INDEX_URL can name one)")


def index_client(index: httpx2.URL) -> httpx2.Client:
    """Return a client with pip's certificate and proxy, which gives the index's credentials to that host alone."""
    certificates = _pip_setting("cert")
    try:
        verify = ssl.create_default_context(cafile=Path(certificates).expanduser()) if certificates else True
    except OSError as error:
        raise IndexSettingsError(f"pip's certificate file {certificates} cannot be read") from error
    proxy = _pip_setting("proxy")
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    try:
        return httpx2.Client(
            auth=_IndexCredentials(index),
            verify=verify,
            proxy=proxy,
            follow_redirects=True,
            timeout=httpx2.Timeout(60, connect=10),
        )
    except (ValueError, httpx2.InvalidURL) as error:
        raise IndexSettingsError(
            "the proxy in ALL_PROXY, HTTPS_PROXY, HTTP_PROXY or pip's settings is no valid http, https or socks5 URL"
        ) from error


class _IndexCredentials(httpx2.Auth):
    """This adds the password from the index's URL, or else from `.netrc`, to requests for the index's own server."""

    def __init__(self, index: httpx2.URL) -> None:
        credentials = (index.username, index.password) if index.userinfo else _netrc_credentials(index.host)
        self._basic = httpx2.BasicAuth(*credentials) if credentials else None
        self._origins = {(index.scheme, index.netloc), ("https", index.netloc)}

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        if self._basic and (request.url.scheme, request.url.netloc) in self._origins:
            yield from self._basic.auth_flow(request)
        else:
            yield request


def _netrc_credentials(host: str) -> tuple[str, str] | None:
    with suppress(OSError, netrc.NetrcParseError):  # pip also goes without a file that it cannot read
        if entry := netrc.netrc(os.environ.get("NETRC")).hosts.get(host):
            login, _, password = entry
            return login, password
    return None


def _pip_setting(name: str) -> str | None:
    """Return one of pip's options, such as `index-url`, from its environment variable or else its files."""
    if value := os.environ.get("PIP_" + name.upper().replace("-", "_")):
        return value
    sections: dict[str, str] = {}
    for file in _pip_files():
        parser = configparser.RawConfigParser()
        try:
            parser.read(file, encoding="utf-8")
        except (configparser.Error, UnicodeDecodeError) as error:
            raise IndexSettingsError(f"pip's settings in {file} are malformed") from error
        for section in parser.sections():
            for key, value in parser.items(section):
                if value and key.replace("_", "-") == name:
                    sections[section] = value
    return next((sections[section] for section in reversed(_PIP_SECTIONS) if section in sections), None)


def _pip_files() -> list[Path]:
    """List pip's configuration files so that a later one overrides an earlier one. Most will not exist."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    filename = "pip.ini" if os.name == "nt" else "pip.conf"
    system_folders, user_folder = _settings_folders()
    system = [folder / "pip" / filename for folder in system_folders] + [Path("/etc/pip.conf")]
    user = [Path.home() / ("pip" if os.name == "nt" else ".pip") / filename, user_folder / "pip" / filename]
    if sys.platform == "darwin":
        system.append(Path("/Library/Application Support/pip", filename))
        user.append(Path.home() / "Library/Application Support/pip" / filename)
    if named and Path(named).exists():
        return [*system, Path(sys.prefix, filename), Path(named)]
    return [*system, *user, Path(sys.prefix, filename)]


def _uv_index() -> str | None:
    """Return the default index of uv's named, user-wide or system-wide configuration file."""
    system_folders, user_folder = _settings_folders()
    files = [folder / "uv" / "uv.toml" for folder in (user_folder, *system_folders)]
    if named := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(named)]
    for file in filter(Path.is_file, files):
        try:
            settings = tomllib.loads(file.read_text(encoding="utf-8"))
            defaults = [index["url"] for index in settings.get("index", []) if index.get("default")]
            addresses = [settings.get("pip", {}).get("index-url"), *defaults, settings.get("index-url")]
        except (ValueError, KeyError, AttributeError, TypeError) as error:
            raise IndexSettingsError(f"uv's settings in {file} are malformed") from error
        if address := next(filter(None, addresses), None):
            return str(address)
    return None


def _settings_folders() -> tuple[list[Path], Path]:
    """Return the system's folders for programs' settings, and the user's."""
    if os.name == "nt":
        return [Path(os.environ.get("PROGRAMDATA", "C:/ProgramData"))], Path(os.environ.get("APPDATA") or Path.home())
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [*map(Path, system), Path("/etc")], Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
