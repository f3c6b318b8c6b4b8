"""Range reads from a folder on a web server.

HfFileSystem reads a whole shard from a server that ignores Range, and neither it nor fsspec checks that a 206
holds the bytes that were asked for.
"""

import random
import re
import time
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar
from urllib.parse import quote

import httpx2

from bitwright.errors import BitwrightError, UnreachableError
from bitwright.store.files import Span, Store

Result = TypeVar("Result")

ATTEMPTS = 6
CONNECT_ATTEMPTS = 3  # a host that takes no connection at all is rarely back within seconds
FIRST_WAIT_SECONDS = 0.25
LONGEST_WAIT_SECONDS = 60.0
MAX_REDIRECTS = 10

_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,20})-(\d{1,20})|\*)/(\d{1,20})")


class _TransientError(Exception):
    """A failure that asking again may cure."""

    def __init__(self, reason: str, wait: float = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


def _public(url: httpx2.URL) -> str:
    """The URL without its password or signature."""
    return str(url.copy_with(userinfo=b"", query=None, fragment=None))


class HttpStore(Store):
    """Files under a base URL. A `token` goes to that URL's own scheme, host and port, and nowhere else."""

    def __init__(self, base: str, name: str | None = None, token: str | None = None) -> None:
        try:
            self._base = httpx2.URL(base)
        except httpx2.InvalidURL as error:
            raise BitwrightError(f"{base!r} is not a valid URL: {error}. Check it.") from error
        super().__init__(name or _public(self._base).rstrip("/"))
        self._token = token
        self._client = httpx2.Client(timeout=httpx2.Timeout(60.0, connect=10.0))
        self._sizes: dict[str, int] = {}

    def locate(self, file: str) -> str:
        return _public(self._url(file))

    def exists(self, file: str) -> bool:
        if self.listing() is not None:
            return super().exists(file)
        # Object stores answer 403 for an absent key when listing is forbidden.
        return self.read_range(file, 0, 1, absent=(403, 404)) is not None

    def read(self, file: str) -> bytes | None:
        return self._fetch(self._url(file), {}, lambda response: self._whole(file, response))

    def read_range(self, file: str, start: int, length: int, absent: tuple[int, ...] = (404,)) -> Span | None:
        headers = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        return self._fetch(self._url(file), headers, lambda response: self._part(file, start, length, response), absent)

    def _url(self, file: str) -> httpx2.URL:
        folder = self._base.raw_path.decode().partition("?")[0].rstrip("/")
        return self._base.copy_with(path=f"{folder}/{quote(file)}")

    def _whole(self, file: str, response: httpx2.Response) -> bytes:
        data = bytearray()
        for chunk in response.iter_bytes():
            data += self._count(chunk)
            self._check_small(file, len(data))
        return bytes(data)

    def _part(self, file: str, start: int, length: int, response: httpx2.Response) -> Span:
        status, stated = response.status_code, response.headers.get("Content-Range", "")
        if status == 200 and response.headers.get("Content-Length") == "0":
            return Span(b"", 0, status)
        if status == 200:
            raise BitwrightError(
                f"The server of {self.locate(file)} ignores Range requests, so reading on would download the whole "
                "file. Serve it from one that honours them, or download it and name the folder."
            )
        found = _CONTENT_RANGE.fullmatch(stated)
        size = int(found[3]) if found else 0
        if status == 416 and start >= size:
            return Span(b"", size, status, stated)
        last = min(start + length, size) - 1
        if not found or found[1] is None or (int(found[1]), int(found[2])) != (start, last):
            raise BitwrightError(
                f"Asked for {length} bytes at {start} of {self.locate(file)}, the server answered with Content-Range "
                f"{stated!r}. Check the server or proxy, or download the model and name the folder."
            )
        if self._sizes.setdefault(file, size) != size:
            raise BitwrightError(f"{self.locate(file)} changed while it was being read. Try again once it is stable.")
        data, expected = bytearray(), last + 1 - start
        for chunk in response.iter_raw():
            data += self._count(chunk)
            if len(data) > expected:
                raise BitwrightError(f"{self.locate(file)} sent more than its Content-Range. Check the server.")
        if len(data) < expected:
            raise _TransientError("the response ended early")
        return Span(bytes(data), size, status, stated)

    def _fetch(
        self,
        url: httpx2.URL,
        headers: dict[str, str],
        consume: Callable[[httpx2.Response], Result],
        absent: tuple[int, ...] = (404,),
    ) -> Result | None:
        """Ask until there is an answer, backing off in between. None means that there is no such file."""
        attempt = 0
        while True:
            attempt += 1
            try:
                with closing(self._open(url, headers)) as response:
                    if response.status_code in absent:
                        return None
                    self._check_status(url, response)
                    return consume(response)
            except (_TransientError, httpx2.RequestError) as error:
                refused = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
                if attempt >= (CONNECT_ATTEMPTS if refused else ATTEMPTS):
                    raise UnreachableError(
                        f"Cannot reach {_public(url)} after {attempt} tries: {error}. "
                        "Check the address and the network, or name a local folder."
                    ) from error
                wait = FIRST_WAIT_SECONDS * 2 ** (attempt - 1) * random.uniform(1.0, 1.5)
                asked = error.wait if isinstance(error, _TransientError) else 0.0
                time.sleep(min(max(wait, asked), LONGEST_WAIT_SECONDS))

    def _open(self, url: httpx2.URL, headers: dict[str, str]) -> httpx2.Response:
        """Follow redirects by hand, so that each hop decides anew whether it may have the token."""
        for _ in range(MAX_REDIRECTS):
            trusted = self._token and (url.scheme, url.netloc) == (self._base.scheme, self._base.netloc)
            credentials = {"Authorization": f"Bearer {self._token}"} if trusted else {}
            request = self._client.build_request("GET", url, headers=headers | credentials)
            response = self._client.send(request, stream=True)
            if response.next_request is None:
                return response
            response.close()
            url = response.next_request.url
        raise BitwrightError(f"{self.name} redirects without end. Check the address.")

    def _check_status(self, url: httpx2.URL, response: httpx2.Response) -> None:
        status = response.status_code
        if status in (408, 429) or status >= 500:
            asked = response.headers.get("Retry-After", "")
            raise _TransientError(f"HTTP {status}", float(asked) if asked.isdecimal() else 0.0)
        if status in (401, 403):
            raise BitwrightError(self._denied(url, status))
        if status not in (200, 206) and not (status == 416 and "Range" in response.request.headers):
            raise BitwrightError(f"{_public(url)} answered with HTTP {status}. Check the address.")

    def _denied(self, url: httpx2.URL, status: int) -> str:
        return f"Access to {_public(url)} was denied (HTTP {status}). Check the address and its permissions."
