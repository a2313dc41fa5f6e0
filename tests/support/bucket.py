"""A Cloud Storage bucket on loopback, with as much of the JSON API as reading it takes."""

import base64
import gzip
import hashlib
import itertools
import re
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import google_crc32c

from tests.support.serving import Handler, Server

NAME = "lab"
PAGE = 3


class Bucket(Server):
    def __init__(self):
        super().__init__(_Handler)
        self.objects = {}  # By name, the metadata and the stored bytes.
        self.damages_weights = False
        self.credentials_seen = []
        self._generations = itertools.count(1)

    @property
    def environment(self):
        """With this, a client is anonymous and asks no other server, least of all the cloud's metadata server."""
        return {"STORAGE_EMULATOR_HOST": self.url, "NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1"}

    def put(self, name, data, gzipped=False, in_parts=False):
        stored = gzip.compress(data) if gzipped else data
        metadata = {"bucket": NAME, "name": name, "size": str(len(stored)), "generation": str(next(self._generations))}
        metadata["crc32c"] = base64.b64encode(google_crc32c.Checksum(stored).digest()).decode()
        metadata |= {} if in_parts else {"md5Hash": base64.b64encode(hashlib.md5(stored).digest()).decode()}
        self.objects[name] = metadata | ({"contentEncoding": "gzip"} if gzipped else {}), stored

    def add(self, prefix, folder=None, **more_files):
        """Upload files under a prefix, and return its URL."""
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()} if folder else {}
        for name, data in (files | more_files).items():
            self.put(f"{prefix}/{name}", data)
        return f"gs://{NAME}/{prefix}"


class _Handler(Handler):
    def do_GET(self):
        bucket, url = self.server, urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        bucket.credentials_seen += self.headers.get_all("Authorization", [])
        if bucket.status:
            return self.answer(bucket.status, bucket.page)
        route = re.fullmatch(rf"(?:/download)?/storage/v1/b/{NAME}/o/?(.*)", url.path)
        if route and not route[1]:
            return self.listing(query.get("prefix", ""), query.get("delimiter"), int(query.get("pageToken", 0)))
        metadata, data = bucket.objects.get(route and unquote(route[1]), ({}, b""))
        if not metadata or query.get("generation") not in (None, metadata["generation"]):
            return self.answer(404, {"error": {"code": 404, "message": "No such object."}})
        if query.get("alt") != "media":
            return self.answer(200, metadata)
        data = data[::-1] if bucket.damages_weights and metadata["name"].endswith(".safetensors") else data
        headers = {"Content-Encoding": "gzip"} if "contentEncoding" in metadata else {}
        return self.send_file(metadata["name"], data, headers)

    def listing(self, prefix, delimiter, start):
        found = {}  # An object's metadata by its name, or None by a subfolder's prefix.
        for name, (metadata, _) in sorted(self.server.objects.items()):
            if name.startswith(prefix):
                first, slash, _ = name.removeprefix(prefix).partition("/")
                found |= {f"{prefix}{first}/": None} if slash and delimiter else {name: metadata}
        page = list(found.items())[start : start + PAGE]
        answer = {
            "kind": "storage#objects",
            "items": [metadata for _, metadata in page if metadata],
            "prefixes": [name for name, metadata in page if not metadata],
        }
        self.answer(200, answer | ({"nextPageToken": str(start + PAGE)} if start + PAGE < len(found) else {}))
