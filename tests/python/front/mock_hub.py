"""A mock Hugging Face hub on loopback, for testing with the real client library. It serves local folders."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee00" * 5
_API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(?:/(?P<route>revision|tree|xet-read-token)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self, models):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = models
        self.downloads = []  # the names of the files that were sent whole
        self.range_bytes = 0  # how much was sent in answer to requests for a range
        self.silent = False  # accepts connections, and never answers
        self.status = None  # if set, every request is answered with this HTTP status
        self.gated = False  # lists a model's files, but refuses to send them
        self.stall_in = None  # the file whose transfer stops half-way
        self.break_in = None  # the file whose transfer is refused
        self.xet = False  # announces `stall_in` as stored in the hub's Xet storage
        self.stalled = threading.Event()
        self.released = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignores broken connections, since tests kill their clients in mid-transfer."""

    def stall(self):
        self.stalled.set()
        self.released.wait()

    @property
    def weights(self):
        return [file for file in self.downloads if file.endswith((".safetensors", ".gguf"))]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        request = _API.fullmatch(path) or _FILE.fullmatch(path)
        if hub.silent or path.startswith("/xet/"):
            hub.stall()
        elif hub.status or not request:
            self.answer(hub.status or 404)
        elif request["name"] not in hub.models:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif request["revision"] not in (None, "main", COMMIT):
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif request.re is _API:
            self.describe(request["name"], request["route"])
        else:
            self.send_file(hub.models[request["name"]] / request["file"])

    def answer(self, status, headers=None, body=b"", length=None):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def describe(self, name, route):
        folder = self.server.models[name]
        files = {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if file.is_file()}
        if route == "xet-read-token":
            access = {"X-Xet-Cas-Url": f"{self.server.url}/xet", "X-Xet-Access-Token": "none"}
            return self.answer(200, access | {"X-Xet-Token-Expiration": 2**32})
        if route == "tree":
            body = [
                {"type": "file", "path": path, "size": file.stat().st_size, "oid": COMMIT}
                for path, file in files.items()
            ]
        else:
            body = {"id": name, "sha": COMMIT}
        return self.answer(200, body=json.dumps(body).encode())

    def send_file(self, file):
        hub = self.server
        if hub.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if not file.exists():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        headers = {"ETag": hashlib.sha256(content).hexdigest()}
        if hub.xet and file.name == hub.stall_in:
            route = f"{hub.url}/api/models/{_FILE.match(self.path)['name']}/xet-read-token/{COMMIT}"
            headers |= {"X-Xet-Hash": headers["ETag"], "X-Xet-Refresh-Route": route}
        if self.command == "HEAD":
            return self.answer(200, headers, content)
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            part = content[int(wanted[1]) : int(wanted[2]) + 1]
            hub.range_bytes += len(part)
            return self.answer(206, headers, part)
        if file.name == hub.break_in:
            return self.answer(403)
        if file.name == hub.stall_in:
            self.answer(200, headers, content[: len(content) // 2], len(content))
            hub.stall()
            return self.wfile.write(content[len(content) // 2 :])
        hub.downloads.append(file.name)
        return self.answer(200, headers, content)
