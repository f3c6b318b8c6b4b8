"""A folder served on loopback, as a plain web server or as the Hub."""

import json
import re
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.server.sent += len(body)
        self.wfile.write(body)
        return True

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append((path, self.headers))
        time.sleep(server.delay)
        if server.interfere and server.interfere(self):
            return None
        if path.startswith("/api/models/owner/model/revision/"):
            siblings = [{"rfilename": file.name} for file in server.folder.iterdir()]
            return self.reply(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        file = server.folder / path.removeprefix(f"/owner/model/resolve/{COMMIT}").lstrip("/")
        if not file.is_file():
            return self.reply(404)
        asked, size = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")), file.stat().st_size
        if not asked:
            return self.reply(200, file.read_bytes())
        first, last = int(asked[1]), min(int(asked[2]), size - 1)
        if first >= size:
            return self.reply(416, Content_Range=f"bytes */{size}")
        modified = file.stat().st_mtime_ns
        known = {"ETag": f'"{modified:x}-{size:x}"', "Last_Modified": formatdate(modified / 1e9, usegmt=True)}
        headers = {name: known[name] for name in server.validators}
        with file.open("rb") as handle:
            handle.seek(first)
            data = handle.read(last + 1 - first)
        return self.reply(206, data, Content_Range=f"bytes {first}-{last}/{size}", **headers)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client that hangs up early is what some tests are about."""


@contextmanager
def serve(folder, interfere=None, delay=0.0, validators=("ETag", "Last_Modified")):
    """Serve a folder, and give the server, whose `requests` and `sent` record its traffic.

    `interfere` sees each request first, and returns true if it has dealt with it.
    `validators` are the headers by which the server tells one version of a file from another.
    """
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder = folder
        server.interfere = interfere
        server.delay = delay
        server.requests = []
        server.sent = 0
        server.validators = validators
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
