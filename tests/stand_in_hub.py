"""A stand-in for the Hugging Face hub on loopback. Like the real one, it redirects for weights."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import threading
from typing import NamedTuple
from urllib.parse import urlsplit

COMMIT = "c0ffee" + "0" * 34
TOKEN = "hf_for_the_stand_in"


class Request(NamedTuple):
    server: str
    method: str
    path: str
    token: str | None
    sent: int


@contextlib.contextmanager
def serving(handler):
    """Yields the address of a server that answers with `handler`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Hub(contextlib.ExitStack):
    """Serves `root/OWNER/NAME` as a repository. The owner "gated" asks for the token, and the
    storage of the owner "whole" ignores ranges."""

    def __init__(self, root):
        super().__init__()
        self.root, self.requests = root, []
        self.troubles = []  # for the next requests for weights: (method, a status or "cut")
        self.storage = self.enter_context(serving(type("Storage", (_Storage,), {"hub": self})))
        self.url = self.enter_context(serving(type("Api", (_Api,), {"hub": self})))

    def environment(self, home):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": TOKEN,
            "no_proxy": "127.0.0.1",
        }

    def sent(self, part=""):
        return sum(request.sent for request in self.requests if part in request.path)


class _Storage(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_file(self.hub.root / self.path.lstrip("/"), {})

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, file, headers):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not wanted or self.path.startswith("/whole/"):
            return self.reply(200, file.read_bytes(), headers)
        start, last = map(int, wanted.groups())
        with file.open("rb") as stream:
            return self.reply(206, os.pread(stream.fileno(), last + 1 - start, start), headers)

    def reply(self, status, body=b"", headers=None):
        length, body = len(body), b"" if self.command == "HEAD" else body
        troubles = self.hub.troubles if self.path.endswith(".safetensors") else []
        if troubles and troubles[0][0] == self.command and (body or self.command == "HEAD"):
            _, trouble = troubles.pop(0)
            if trouble == "cut":
                body, self.close_connection = body[:2], True
            else:
                status, length, body, headers = trouble, 0, b"", {}
        token = self.headers.get("Authorization")
        server = type(self).__name__
        self.hub.requests.append(Request(server, self.command, self.path, token, len(body)))
        self.send_response(status)
        for name, value in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)


class _Api(_Storage):
    def do_GET(self):
        path = urlsplit(self.path).path
        if found := re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree/)?.*", path):
            return self.describe(found[1], as_tree=bool(found[2]))
        found = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        if not found:
            return self.reply(404)
        if path.startswith("/gated/") and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        name, headers = f"{found[1]}/{found[2]}", {"X-Repo-Commit": COMMIT}
        file = self.hub.root / name
        if not file.is_file():
            return self.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if file.suffix not in (".safetensors", ".bin"):
            return self.send_file(file, headers | {"ETag": _etag(file)})
        headers |= {"X-Linked-Etag": _etag(file), "X-Linked-Size": file.stat().st_size}
        return self.reply(302, headers=headers | {"Location": f"{self.hub.storage}/{name}"})

    def describe(self, name, as_tree):
        folder = self.hub.root / name
        files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
        tree = [
            {"type": "file", "path": path, "size": file.stat().st_size, "oid": _etag(file)}
            for path, file in files.items()
        ]
        model = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
        self.reply(200, json.dumps(tree if as_tree else model).encode())


def _etag(file):
    return hashlib.sha256(bytes(file)).hexdigest()
