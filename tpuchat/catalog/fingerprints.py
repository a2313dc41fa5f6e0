"""Tells whether a local model's files have changed, without reading them."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from tpuchat.protocol.records import Fingerprints

# What a model is loaded from. A trainer's logs and optimizer state often change in the same folder, and do not count.
_MODEL_FILES = (
    "*.safetensors",
    "pytorch_model*.bin",
    "adapter_model.bin",
    "*.index.json",
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokeniz*",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "*tokens*.json",
    "chat_template.*",
    "modeling*.py",
    "configuration*.py",
)


def is_model_file(name: str) -> bool:
    return any(fnmatch(name, kind) for kind in _MODEL_FILES)


def take(paths: Iterable[str]) -> Fingerprints:
    """For each of these folders or GGUF files, hash the name, size, mtime and ctime of each model file."""
    return {path: _digest(Path(path)) for path in paths}


def _digest(path: Path) -> str:
    files, facts = [path], []
    with suppress(OSError):  # It is one file, or it is gone.
        files = [path / name for name in os.listdir(path) if is_model_file(name)]
        files += path.glob("custom_generate/*.py")
    for file in sorted(files):
        with suppress(OSError):
            stat = file.stat()
            # `cp -p` and rsync restore the mtime, but nothing can restore the ctime.
            facts.append((file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return hashlib.sha256(repr(facts).encode()).hexdigest()
