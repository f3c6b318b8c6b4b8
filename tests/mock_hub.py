"""A Hub on loopback that takes uploads as huggingface_hub sends them without Xet, within the Hub's limits."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import yaml
from serving import Server

TOKEN = "hf_for_the_mock"
LARGEST_REGULAR_FILE = 10 << 20
MOST_FILES_PER_COMMIT = 100


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.safetensors filter=lfs\n"})
    commits: list = field(default_factory=list)

    @property
    def head(self):
        return f"{len(self.commits) + 1:040x}"


def is_large(path, size):
    return path.endswith((".gguf", ".safetensors")) or size > LARGEST_REGULAR_FILE


def entry(path, data):
    git_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    found = {"type": "file", "path": path, "size": len(data), "oid": git_hash}
    if is_large(path, len(data)):
        found |= {
            "oid": "0" * 40,
            "lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 9},
        }
    return found


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.answer(urlsplit(self.path).path, body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Content-Type", "application/json")
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_GET

    def answer(self, path, body):
        hub = self.server
        if path.startswith("/storage/"):
            assert hashlib.sha256(body).hexdigest() == path.rpartition("/")[2]
            hub.storage[path.rpartition("/")[2]] = body
            hub.stored.append(len(body))
            return 200, {}
        if self.command != "GET" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 403, {"error": "You have read access only"}
        if path == "/api/validate-yaml":
            yaml.safe_load(json.loads(body)["content"].split("---")[1])
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            if name in hub.repositories:
                return 409, {"error": "You already created this model repo"}
            hub.repositories[name] = Repository(asked.get("private", asked.get("visibility") == "private"))
            return 200, {"url": f"{hub.url}/{name}"}
        if path.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for one in objects:
                if one["oid"] not in hub.storage:
                    one["actions"] = {"upload": {"href": f"{hub.url}/storage/{one['oid']}"}}
            return 200, {"objects": objects, "transfer": "basic"}
        name, verb = re.match(r"/api/models/([^/]+/[^/]+)/?(\w*)", path).groups()
        if name not in hub.repositories:
            return 404, {"error": "Repository not found"}
        return getattr(self, verb or "describe")(name, hub.repositories[name], body)

    def describe(self, name, repository, _):
        return 200, {"id": name, "sha": repository.head, "private": repository.private}

    def tree(self, _, repository, __):
        return 200, [entry(path, data) for path, data in repository.files.items()]

    def settings(self, _, repository, body):
        asked = json.loads(body)
        repository.private = asked.get("private", asked.get("visibility") == "private")
        return 200, {}

    def preupload(self, _, repository, body):
        ignored = repository.files.get(".gitignore", b"").decode().split()
        files = json.loads(body)["files"]
        for file in files:
            file["uploadMode"] = "lfs" if is_large(file["path"], file["size"]) else "regular"
            file["shouldIgnore"] = file["path"] in ignored
        return 200, {"files": files}

    def commit(self, name, repository, body):
        header, *lines = map(json.loads, body.splitlines())
        if refusal := self.server.before_commit(repository):
            return refusal, {"error": "Something went wrong"}
        if header["value"].get("parentCommit", repository.head) != repository.head:
            return 412, {"error": "A commit has happened since"}
        assert len(lines) <= MOST_FILES_PER_COMMIT and {line["key"] for line in lines} <= {"file", "lfsFile"}
        files = [line["value"] for line in lines]
        for file in files:
            data = self.server.storage[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            repository.files[file["path"]] = data
        repository.commits.append([file["path"] for file in files])
        return 200, {"commitUrl": f"{self.server.url}/{name}/commit/{repository.head}", "commitOid": repository.head}


@contextmanager
def mock_hub():
    """Yield the server. Its `before_commit(repository)` may change the repository, or return a status to fail with."""
    with Server(("127.0.0.1", 0), Handler) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.repositories, hub.storage, hub.stored = {}, {}, []
        hub.before_commit = lambda _: None
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
