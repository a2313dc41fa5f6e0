"""A Hub on loopback that pages, serves ranges, speaks Xet and refuses as huggingface_hub expects the real one to."""

import hashlib
import re
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from tests.support.serving import Handler, Server

COMMIT = "c0ffee" + "0" * 34
PAGE = 2
_LFS_SUFFIXES = (".safetensors", ".bin", ".gguf", "tokenizer.json")
_XET_CHUNK = 64 * 1024
_XET_CHUNK_HEADER = 8
_CHUNKS_IN_A_TERM = 256


class Hub(Server):
    def __init__(self):
        super().__init__(_Handler)
        self.repos, self.gated = {}, set()
        self.has_search = True
        self.tasks, self.downloads = {}, {}  # By repo, what a search goes by.
        self.heads = {}  # By repo, its latest commit if that is not COMMIT.
        self.commits = {}  # By repo, its older commits and their files.
        self.tags = {}  # The commit of each.
        self.weights_status = None  # With which to refuse to send weights, while all else works.
        self.damages_weights = False
        self.lists_sizes = True
        self.has_xet = False
        self.xet_files = {}  # By Xet hash, the name and data of each file that a client was told of.

    def add(self, name, folder, **more_files):
        self.repos[name] = {path.name: path.read_bytes() for path in Path(folder).iterdir()} | more_files

    def push(self, name, **changed_files):
        """Make a commit, and return its hash."""
        older = self.commits.setdefault(name, {})
        older[self.heads.get(name, COMMIT)] = self.repos[name]
        self.repos[name] = self.repos[name] | changed_files
        self.heads[name] = f"{len(older):x}".ljust(40, "a")
        return self.heads[name]


class _Handler(Handler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        if hub.status:
            return self.answer(hub.status, hub.page)
        if url.path == "/api/models":
            return self.search(parse_qs(url.query)) if hub.has_search else self.answer(404)
        if "/xet-read-token/" in url.path or url.path.startswith("/xet/"):
            return self.xet(url.path)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", url.path)
        if not route or route[1] not in hub.repos:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        name, kind, revision, file = route.groups()
        head = hub.heads.get(name, COMMIT)
        commit = head if revision in (None, "main") else hub.tags.get(revision, revision)
        if (files := hub.repos[name] if commit == head else hub.commits.get(name, {}).get(commit)) is None:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if kind == "tree":
            return self.answer(
                200, [{"type": "file", "path": p, "size": len(d), "oid": etag(p, d)} for p, d in files.items()]
            )
        if kind != "resolve":
            siblings = [
                {"rfilename": path, "size": len(data) if hub.lists_sizes else None} for path, data in files.items()
            ]
            return self.answer(200, {"id": name, "sha": commit, "siblings": siblings})
        if name in hub.gated:
            return self.answer(403, headers={"X-Error-Code": "GatedRepo"})
        if unquote(file) not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.resolve(name, commit, unquote(file), files[unquote(file)])

    do_HEAD = do_GET

    def search(self, query):
        hub, query = self.server, {key: values[0] for key, values in query.items()}
        text, start, task = query.get("search", ""), int(query.get("cursor", 0)), query.get("pipeline_tag")
        found = [
            {"id": name, "downloads": hub.downloads.get(name, 1200), "gated": name in hub.gated}
            for name in hub.repos
            if text.lower() in name.lower() and task in (None, hub.tasks.get(name, "text-generation"))
        ]
        found.sort(key=lambda entry: -entry["downloads"])
        more = f'<{hub.url}/api/models?{urlencode(query | {"cursor": start + PAGE})}>; rel="next"'
        self.answer(200, found[start : start + PAGE], {"Link": more} if start + PAGE < len(found) else {})

    def resolve(self, repo, commit, name, data):
        hub, headers = self.server, {"X-Repo-Commit": commit, "ETag": f'"{etag(name, data)}"'}
        if hub.has_xet and name.endswith(_LFS_SUFFIXES):
            headers["X-Xet-Hash"] = xet_hash = hashlib.blake2s(data).hexdigest()
            headers["X-Xet-Refresh-Route"] = f"{hub.url}/api/models/{repo}/xet-read-token/{commit}"
            hub.xet_files[xet_hash] = name, data
        if self.command == "GET" and name.endswith(".safetensors"):
            if hub.weights_status:
                return self.answer(hub.weights_status, hub.page)
            data = data[::-1] if hub.damages_weights else data
        return self.send_file(name, data, headers)

    def xet(self, path):
        """Serve a token, the recipe for a file, or its chunks. Each file is one xorb of uncompressed chunks."""
        hub = self.server
        if "/xet-read-token/" in path:
            token = {"casUrl": f"{hub.url}/xet", "accessToken": "token", "exp": 2**33}
            names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
            return self.answer(200, token, dict(zip(names, token.values(), strict=True)))
        xet_hash = path.rpartition("/")[2]
        name, data = hub.xet_files[xet_hash]
        if hub.weights_status and name.endswith(".safetensors"):
            return self.answer(hub.weights_status, hub.page)
        if "/reconstructions/" in path:
            return self.reconstruction(xet_hash, len(data))
        first, end = self.wanted_range(_xorb_offset(len(data)))
        stride = _XET_CHUNK + _XET_CHUNK_HEADER
        starts = range(first // stride * _XET_CHUNK, -(-end // stride) * _XET_CHUNK, _XET_CHUNK)
        hub.served.append((f"xet:{name}", first, end - first))
        body = b"".join(_with_header(data[start : start + _XET_CHUNK]) for start in starts)
        return self.answer(206, body, offset=first)

    def reconstruction(self, xet_hash, size):
        first, end = self.wanted_range(size)
        if first >= size:
            return self.answer(416)
        terms, fetches, stride = [], [], _CHUNKS_IN_A_TERM * _XET_CHUNK
        for start in range(first - first % stride, end, stride):
            stop = min(start + stride, size)
            chunks = {"start": start // _XET_CHUNK, "end": -(-stop // _XET_CHUNK)}
            terms.append({"hash": xet_hash, "unpacked_length": stop - start, "range": chunks})
            ranges = [{"chunks": chunks, "bytes": {"start": _xorb_offset(start), "end": _xorb_offset(stop) - 1}}]
            fetches.append({"url": f"{self.server.url}/xet/xorbs/{xet_hash}", "ranges": ranges})
        recipe = {"offset_into_first_range": first % stride, "terms": terms, "xorbs": {xet_hash: fetches}}
        return self.answer(200, recipe)


def _xorb_offset(file_offset):
    return file_offset + _XET_CHUNK_HEADER * -(-file_offset // _XET_CHUNK)


def _with_header(chunk):
    """The header has a version, the stored length, the compression scheme and the plain length."""
    return 2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk


def etag(name, data):
    """A large file goes by its SHA-256, and any other by its Git hash."""
    if name.endswith(_LFS_SUFFIXES):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
