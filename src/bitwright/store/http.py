"""Read byte ranges from a folder on a web server.

HfFileSystem reads a whole shard from a server that ignores Range, and neither it nor fsspec checks that a 206
holds the bytes that were asked for.
"""

import hashlib
import logging
import random
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from time import monotonic
from typing import NamedTuple, TypeVar
from urllib.parse import quote

import httpx2
from socksio import SOCKSError

from bitwright.errors import BitwrightError, SourceChangedError, UnreachableError
from bitwright.store.files import LocalStore, Span, Store, is_inside
from bitwright.store.known_files import CARD_FILE, USUAL_FILES

Result = TypeVar("Result")

ATTEMPTS = 6
CONNECT_ATTEMPTS = 3  # A host that takes no connection at all is rarely back within seconds.
FIRST_WAIT_SECONDS = 0.25
LONGEST_WAIT_SECONDS = 600.0  # The Hub counts requests over five minutes.
#: How long each try waits for a silent server. The first is short, so that the user hears of it soon.
SILENT_SECONDS = (10.0, 10.0, 60.0)
SLOWEST_BYTES_PER_SECOND = 200
NOTICED_WAIT_SECONDS = 5.0
MAX_REDIRECTS = 10
CONCURRENT_REQUESTS = 8

_ABSENT_OR_DENIED = (403, 404)  # Object stores answer 403 for an absent key when listing is forbidden.
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,20})-(\d{1,20})|\*)/(\d{1,20})")
_log = logging.getLogger("bitwright")


class Version(NamedTuple):
    """These headers say which version of a file a server sends. Either may be absent."""

    etag: str | None
    last_modified: str | None


class _TransientError(Exception):
    """A request failed, and asking again may cure that. The server asked for a pause of `wait` seconds."""

    def __init__(self, reason: str, wait: float = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


def _public(url: httpx2.URL) -> str:
    """Return a URL without its password or signature."""
    return str(url.copy_with(userinfo=b"", query=None, fragment=None))


def _new_client() -> httpx2.Client:
    """Return a client with the proxies and certificates that the environment names."""
    try:
        return httpx2.Client()
    except (ValueError, OSError, httpx2.InvalidURL) as error:
        reason = str(error).partition(" URL(")[0].rstrip(".")  # The proxy's URL may hold credentials.
        raise UnreachableError(
            f"The network settings cannot be used: {reason}. Check that ALL_PROXY, HTTPS_PROXY and HTTP_PROXY start "
            "with http://, https:// or socks5://, and that any SSL_CERT_FILE exists."
        ) from error


def _asked_wait(response: httpx2.Response) -> float:
    """Return the seconds that the server asks us to wait, in Retry-After or else in the Hub's RateLimit."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    asked = response.headers.get("Retry-After", "")
    if asked.isdecimal():
        return float(asked)
    limit = parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
    return limit.reset_in_seconds + 1.0 if limit else 0.0


class HttpStore(Store):
    """This store reads files under a base URL. A `token` goes only to that URL's scheme, host and port."""

    #: The statuses that mean that a file is absent, once the server has given out another.
    _absent_once_open: tuple[int, ...] = _ABSENT_OR_DENIED
    #: Whether each URL always gives the same bytes, as one that names a commit does.
    is_immutable = False

    def __init__(self, base: str, name: str | None = None, token: str | None = None) -> None:
        try:
            self._base = httpx2.URL(base)
        except httpx2.InvalidURL as error:
            raise BitwrightError(f"{base!r} is not a valid URL: {error}. Check it.") from error
        super().__init__(name or _public(self._base).rstrip("/"))
        self._token = token
        self._client = _new_client()
        self._absent: tuple[int, ...] = (404,)
        self._quiet_until = 0.0
        self._unreachable: UnreachableError | None = None
        self._sizes: dict[str, int] = {}
        #: The temporary folder of `on_disk`, and the names that it has asked the server for.
        self._small: Path | None = None
        self._tried: set[str] = set()
        #: The SHA-256 of each small file as it was first read, or None for one that was absent.
        self._digests: dict[str, str | None] = {}
        self._versions: dict[str, set[Version]] = {}
        #: Where each URL of an immutable store last led.
        self._redirects: dict[httpx2.URL, httpx2.URL] = {}

    def locate(self, file: str) -> str:
        return _public(self._url(file))

    def exists(self, file: str) -> bool:
        if self.listing() is not None:
            return super().exists(file)
        return self.read_range(file, 0, 1, absent=_ABSENT_OR_DENIED) is not None

    def read(self, file: str) -> bytes | None:
        data = self._fetch(self._url(file), {}, lambda response: self._whole(file, response))
        digest = None if data is None else hashlib.sha256(data).hexdigest()
        if file != CARD_FILE and self._digests.setdefault(file, digest) != digest:
            raise SourceChangedError.of(self.locate(file))
        return data

    def check_unchanged(self) -> None:
        """Fetch the small files again, and ask again for those that were absent."""
        if not self.is_immutable:
            with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                list(pool.map(self.read, list(self._digests)))

    def versions(self, file: str) -> set[Version]:
        """Return every version that the server has stated for a range of this file."""
        with self._lock:
            return set(self._versions.get(file, ()))

    def read_range(self, file: str, start: int, length: int, absent: tuple[int, ...] = (404,)) -> Span | None:
        headers = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        return self._fetch(self._url(file), headers, lambda response: self._part(file, start, length, response), absent)

    def on_disk(self, files: Iterable[str]) -> LocalStore:
        """Download the small files, but never weights. A plain server lists none, so each usual name is tried."""
        # A dense layer of Sentence Transformers has a small file of weights, in a folder of its own.
        if any(file.endswith((".safetensors", ".gguf")) and not file.endswith("/model.safetensors") for file in files):
            return super().on_disk(files)
        if not self._small:
            self._small = Path(tempfile.mkdtemp(prefix="bitwright-"))
            weakref.finalize(self, shutil.rmtree, self._small, ignore_errors=True)
        for file in sorted({*files, *USUAL_FILES, CARD_FILE} - self._tried):
            data = self.read(file) if is_inside(file) else None
            if data is not None:
                (self._small / file).parent.mkdir(parents=True, exist_ok=True)
                (self._small / file).write_bytes(data)
            self._tried.add(file)
        return LocalStore(self._small, self.name)

    def _url(self, file: str) -> httpx2.URL:
        folder = self._base.raw_path.decode().partition("?")[0].rstrip("/")
        return self._base.copy_with(path=f"{folder}/{quote(file)}")

    def _received(self, response: httpx2.Response, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield a response's chunks, and time out on a trickle, which never trips the client's own timeout."""
        deadline = monotonic() + response.request.extensions["timeout"]["read"]
        for chunk in chunks:
            deadline += len(chunk) / SLOWEST_BYTES_PER_SECOND
            if monotonic() > deadline:
                raise httpx2.ReadTimeout("it trickles")
            yield self._count(chunk)

    def _whole(self, file: str, response: httpx2.Response) -> bytes:
        """Return the body of a response that holds a small file."""
        data = bytearray()
        for chunk in self._received(response, response.iter_bytes()):
            data += chunk
            self._check_small(file, len(data))
        return bytes(data)

    def _part(self, file: str, start: int, length: int, response: httpx2.Response) -> Span:
        """Return the span in the answer to a range request, after checking that it is the one asked for."""
        status = response.status_code
        stated = response.headers.get("Content-Range", "")
        if status == 200 and response.headers.get("Content-Length") == "0":
            return Span(b"", 0, status)
        if status == 200:
            raise BitwrightError(
                f"The server of {self.locate(file)} ignores Range requests, so reading on would download the whole "
                "file. Serve it from one that honours them, or download it and name the folder."
            )
        found = _CONTENT_RANGE.fullmatch(stated)
        size = int(found[3]) if found else 0
        if found and self._sizes.get(file, size) != size:
            raise SourceChangedError.of(self.locate(file))
        if status == 416 and start >= size:
            return Span(b"", size, status, stated)
        last = min(start + length, size) - 1
        if not found or found[1] is None or (int(found[1]), int(found[2])) != (start, last):
            raise BitwrightError(
                f"Asked for {length} bytes at {start} of {self.locate(file)}, the server answered with Content-Range "
                f"{stated!r}. Check the server or proxy, or download the model and name the folder."
            )
        self._sizes[file] = size
        version = Version(response.headers.get("ETag"), response.headers.get("Last-Modified"))
        with self._lock:
            self._versions.setdefault(file, set()).add(version)
        return Span(self._body(file, response, last + 1 - start), size, status, stated)

    def _body(self, file: str, response: httpx2.Response, expected: int) -> bytes:
        """Return the body of a range, which must have exactly the `expected` length."""
        data = bytearray()
        for chunk in self._received(response, response.iter_raw()):
            data += chunk
            if len(data) > expected:
                raise BitwrightError(f"{self.locate(file)} sent more than its Content-Range. Check the server.")
        if len(data) < expected:
            raise _TransientError("the response ended early")
        return bytes(data)

    def _fetch(
        self,
        url: httpx2.URL,
        headers: dict[str, str],
        consume: Callable[[httpx2.Response], Result],
        absent: tuple[int, ...] = (404,),
    ) -> Result | None:
        """Ask until there is an answer, and return what `consume` makes of it, or None if there is no such file."""
        attempt = 0
        stalls = 0
        while not self._unreachable:  # Once one thread has given up, the others do not wait as long again.
            attempt += 1
            try:
                with closing(self._open(url, headers, SILENT_SECONDS[stalls])) as response:
                    if response.status_code in (*absent, *self._absent):
                        return None
                    self._check_status(url, response)
                    self._absent = self._absent_once_open
                    return consume(response)
            except (_TransientError, httpx2.RequestError, SOCKSError) as error:
                if isinstance(error, httpx2.TimeoutException):
                    stalls += 1
                self._back_off(url, error, attempt, stalls)
        raise self._unreachable

    def _back_off(self, url: httpx2.URL, error: Exception, attempt: int, stalls: int) -> None:
        """Wait before the next attempt, or mark the server as unreachable if there is to be none."""
        stalled = isinstance(error, httpx2.TimeoutException)
        reason = "the server does not answer in time" if stalled else str(error).rstrip(".")
        asked = error.wait if isinstance(error, _TransientError) else 0.0
        most_attempts = CONNECT_ATTEMPTS if isinstance(error, httpx2.ConnectError) else ATTEMPTS
        if asked > LONGEST_WAIT_SECONDS:
            self._unreachable = UnreachableError(
                f"Cannot read {_public(url)}: {reason}. Try again in {asked:.0f} seconds, as the server asks."
            )
        elif attempt >= most_attempts or stalls == len(SILENT_SECONDS):
            self._unreachable = UnreachableError(
                f"Cannot reach {_public(url)} after {attempt} tries: {reason}. "
                "Check the address and the network, or name a local folder."
            )
        else:
            wait = max(asked, FIRST_WAIT_SECONDS * 2 ** (attempt - 1) * random.uniform(1.0, 1.5))
            if stalled or wait >= NOTICED_WAIT_SECONDS:
                self._tell(f"Waiting for {_public(url)}: {reason}. The next try is in {wait:.0f} s.")
            time.sleep(wait)

    def _tell(self, message: str) -> None:
        """Warn the user of a wait, once for all the threads that wait together."""
        with self._lock:
            if monotonic() >= self._quiet_until:
                self._quiet_until = monotonic() + NOTICED_WAIT_SECONDS
                _log.warning(message)

    def _open(self, url: httpx2.URL, headers: dict[str, str], timeout_seconds: float) -> httpx2.Response:
        """Go straight to where this URL led before, until that link expires or fails.

        The Hub counts every request that it redirects to its CDN, and allows a few thousand in five minutes.
        """
        if signed := self._redirects.get(url):
            with suppress(httpx2.RequestError, SOCKSError):
                response = self._follow(signed, headers, timeout_seconds)
                if response.status_code == 206:
                    return response
                response.close()
            self._redirects.pop(url, None)
        response = self._follow(url, headers, timeout_seconds)
        if self.is_immutable and response.status_code == 206 and response.url != url:
            self._redirects[url] = response.url
        return response

    def _follow(self, url: httpx2.URL, headers: dict[str, str], timeout_seconds: float) -> httpx2.Response:
        """Follow redirects by hand, so that each hop decides anew whether it may have the token."""
        timeout = httpx2.Timeout(timeout_seconds, connect=SILENT_SECONDS[0])
        for _ in range(MAX_REDIRECTS):
            trusted = self._token and (url.scheme, url.netloc) == (self._base.scheme, self._base.netloc)
            credentials = {"Authorization": f"Bearer {self._token}"} if trusted else {}
            request = self._client.build_request("GET", url, headers=headers | credentials, timeout=timeout)
            response = self._client.send(request, stream=True)
            if response.next_request is None:
                return response
            response.close()
            url = response.next_request.url
        raise BitwrightError(f"{self.name} redirects without end. Check the address.")

    def _check_status(self, url: httpx2.URL, response: httpx2.Response) -> None:
        """Raise `_TransientError` for a status that may pass, and `BitwrightError` for any other failure."""
        status = response.status_code
        if status in (408, 429) or status >= 500:
            reason = "it limits the rate of requests (HTTP 429)" if status == 429 else f"HTTP {status}"
            raise _TransientError(reason, _asked_wait(response))
        if status in (401, 403):
            raise BitwrightError(self._denied(url, status))
        if status not in (200, 206) and not (status == 416 and "Range" in response.request.headers):
            raise BitwrightError(f"{_public(url)} answered with HTTP {status}. Check the address.")

    def _denied(self, url: httpx2.URL, status: int) -> str:
        absent = ", or it is not there" if status == 403 else ""
        return f"Access to {_public(url)} was denied (HTTP {status}){absent}. Check the address and its permissions."
