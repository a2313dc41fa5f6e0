"""Preloads tcmalloc into the engine's ranks. torch_tpu frees memory across threads, which glibc's malloc is slow at."""

from pathlib import Path

from tpuchat import chips


def installed(root: Path = Path("/")) -> str | None:
    """Return the path of the library, or None if this host lacks it."""
    libraries = (*root.glob("usr/lib/*/libtcmalloc_minimal.so.4"), *root.glob("usr/lib64/libtcmalloc_minimal.so.4"))
    return f"/{min(libraries).relative_to(root)}" if libraries else None


def preloaded(environment: dict[bytes, bytes], root: Path = Path("/")) -> dict[bytes, bytes]:
    """Return the environment for a process that may run on a TPU. An allocator that the user has chosen is kept."""
    given = environment.get(b"LD_PRELOAD", b"")
    if b"malloc" in given or not chips.on_the_bus(root) or not (library := installed(root)):
        return environment
    return environment | {b"LD_PRELOAD": b":".join(filter(None, [given, library.encode()]))}
