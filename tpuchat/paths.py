"""Where tpuchat keeps its files. TPUCHAT_HOME gathers them all under one folder."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from tpuchat.errors import Failure

_SOCKET = "engine.sock"
RANKS_SOCKET = "ranks.sock"  # Where the launcher and rank 0 reach the front.


def _folder(name: str, default: Callable[[str], Path]) -> Path:
    home = os.environ.get("TPUCHAT_HOME")
    return Path(home).expanduser().absolute() / name if home else default("tpuchat")


def private(folder: Path) -> Path:
    """Create `folder` if needed, make it accessible only to its owner, and return it."""
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    except OSError as error:
        fix = "Set TPUCHAT_HOME to a folder that you own."
        raise Failure(f"Cannot use the folder {folder}: {error.strerror}.", fix) from error
    return folder


def config_file() -> Path:
    return _folder("", platformdirs.user_config_path) / "config.toml"


def themes_folder() -> Path:
    return config_file().with_name("themes")


def compile_cache_folder() -> Path:
    return _folder("cache", platformdirs.user_cache_path) / "compiled"


def bucket_cache_folder() -> Path:
    """The folder for the local copies of gs:// models."""
    return _folder("cache", platformdirs.user_cache_path) / "buckets"


def history_file() -> Path:
    return private(_folder("data", platformdirs.user_data_path)) / "history.db"


def remembered_file() -> Path:
    """The file that keeps the last model and theme for the next run."""
    return history_file().with_name("remembered.json")


def api_key_file() -> Path:
    """The file that keeps the endpoint's key."""
    return history_file().with_name("api-key")


def run_folder() -> Path:
    """The folder for the engine's socket, lock and logs."""
    # XDG_RUNTIME_DIR would be removed at logout. The host name separates hosts that share a home folder.
    return private(_folder("state", platformdirs.user_state_path) / f"run-{socket.gethostname()}")


def scratch_folder() -> Path:
    """The folder for the running engine's temporary files. The next engine empties it."""
    return private(run_folder() / "scratch")


def draft_file() -> Path:
    """The file that keeps the prompt that was being typed when the terminal closed."""
    return history_file().with_name("draft.txt")


def open_chats_folder() -> Path:
    """The folder in which each app marks the chat that it has open."""
    return private(history_file().with_name("open-chats"))


def log_file() -> Path:
    return run_folder() / "engine.log"


def client_log_file() -> Path:
    return run_folder() / "tpuchat.log"


def lock_file() -> Path:
    return run_folder() / "engine.lock"


def socket_file() -> Path:
    return run_folder() / _SOCKET


def exit_reason_file() -> Path:
    """The file in which a rank records why it is exiting. The front leaves it there after a crash."""
    return run_folder() / "exit-reason.json"


@contextmanager
def socket_address(name: str = _SOCKET) -> Iterator[str]:
    """Yield an address for a socket in the run folder.

    A Unix socket's path is limited to 107 bytes, so a longer one is reached through /proc/self/fd.
    """
    path = str(run_folder() / name)
    if len(os.fsencode(path)) < 100:
        yield path
        return
    folder = os.open(run_folder(), os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{name}"
    finally:
        os.close(folder)


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    temporary.write_bytes(data)
    temporary.replace(path)
