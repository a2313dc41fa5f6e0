"""A Hub on loopback that pages, serves ranges and refuses as huggingface_hub expects the real one to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
PAGE = 2


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.gated, self.served = {}, set(), []  # served: (file, first byte, bytes).
        self.status = None  # With which to refuse everything.
        self.has_search = True
        self.stall_after = None  # Bytes of a download after which it hangs, until `resume` is set.
        self.resume = threading.Event()
        self.commits = {}  # By repo, its older commits and their files.

    def add(self, name, folder, **more_files):
        self.repos[name] = {path.name: path.read_bytes() for path in Path(folder).iterdir()} | more_files

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.resume.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        if hub.status:
            return self.answer(hub.status)
        if url.path == "/api/models":
            return self.search(parse_qs(url.query)) if hub.has_search else self.answer(404)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", url.path)
        if not route or route[1] not in hub.repos:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        name, kind, revision, file = route.groups()
        commit = COMMIT if revision in (None, "main") else revision
        if (files := hub.repos[name] if commit == COMMIT else hub.commits.get(name, {}).get(commit)) is None:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if kind == "tree":
            return self.answer(
                200, [{"type": "file", "path": p, "size": len(d), "oid": etag(d)} for p, d in files.items()]
            )
        if kind != "resolve":
            siblings = [{"rfilename": path, "size": len(data)} for path, data in files.items()]
            return self.answer(200, {"id": name, "sha": commit, "siblings": siblings})
        if name in hub.gated:
            return self.answer(403, headers={"X-Error-Code": "GatedRepo"})
        if unquote(file) not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.send_file(unquote(file), files[unquote(file)], commit)

    do_HEAD = do_GET

    def search(self, query):
        text, start = query["search"][0], int(query.get("cursor", [0])[0])
        found = [name for name in self.server.repos if text.lower() in name.lower()]
        page = [
            {"id": name, "downloads": 1200, "gated": name in self.server.gated} for name in found[start : start + PAGE]
        ]
        more = f'<{self.server.url}/api/models?search={text}&cursor={start + PAGE}>; rel="next"'
        self.answer(200, page, {"Link": more} if start + PAGE < len(found) else {})

    def send_file(self, name, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag(data)}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        first = int(wanted[1]) if wanted else 0
        part = data[first : int(wanted[2]) + 1 if wanted and wanted[2] else None]
        if wanted:
            headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
        if self.command == "GET":
            self.server.served.append((name, first, len(part)))
        self.answer(206 if wanted else 200, part, headers)

    def answer(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            stall = self.server.stall_after
            self.wfile.write(body[:stall])
            if stall and len(body) > stall:
                self.server.resume.wait()
                self.wfile.write(body[stall:])


def etag(data):
    return hashlib.sha256(data).hexdigest()
