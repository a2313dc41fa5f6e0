"""Models that are only files, which is all that the catalog looks at, and ways to watch their downloads."""

import json

from tpuchat.catalog.download import fetch_weights
from tpuchat.catalog.locate import locate

WEIGHTS = "model.safetensors"


class Cancel(Exception):
    pass


def weights(fill=b"a", size=200_000):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + fill * size


def model(**more_files):
    return {"config.json": b"{}", "tokenizer.json": b"{ }", "README.md": b"One", WEIGHTS: weights()} | more_files


def download(name, revision=None):
    """Get a model's files as the engine does."""
    source = locate(name, revision, on_update=lambda *_: None)
    fetch_weights(source)
    return source


def weights_of(source):
    return (source.folder / WEIGHTS).read_bytes()


def fetched(server):
    """The names of the files that were sent since the last call."""
    names = {name for name, *_ in server.served}
    server.served.clear()
    return names


def partial_files(folder):
    return list(folder.rglob("*.incomplete"))


def cancel_once_begun(done, total):
    if done:
        raise Cancel
