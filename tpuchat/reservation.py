"""Chooses free TPU chips for this process, and keeps other tpuchat processes from choosing them too.

libtpu opens a chip seconds or minutes after it was chosen. Until then, and for as long as this process lives, an
abstract Unix socket stands for the chip. It works across users, needs no file, and the kernel frees it on any exit.
"""

import errno
import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tpuchat import chips
from tpuchat.errors import Failure
from tpuchat.text import plural

WAIT_SECONDS = 60  # After a kill, chips are reported to stay busy for up to 30 s.
_POLL_SECONDS = 1
_held = ExitStack()


def reserve(count: int, on_wait: Callable[[str], None]) -> list[int]:
    """Reserve `count` neighbouring chips among the visible ones, and return their indices.

    If too few are free, this waits for a while, and tells `on_wait` who has them whenever that changes.
    """
    nodes = chips.visible_nodes(chips.on_the_bus(), os.environ)
    indices = list(nodes)
    # Ranks must be wired to each other, so a group takes an aligned run of chips, such as 0-3 or 4-7.
    blocks = [indices[start : start + count] for start in range(0, len(indices) - count + 1, count)]
    if not blocks:
        cause = f"The model needs {plural(count, 'chip')} on this host, which has {len(nodes)} visible."
        raise Failure(cause, "Check TPU_VISIBLE_DEVICES.")
    deadline, shown = time.monotonic() + WAIT_SECONDS, ""
    while not (block := next((block for block in blocks if _take([nodes[index] for index in block])), None)):
        busy = _describe_busy(nodes)
        if time.monotonic() > deadline:
            cause = f"The model needs {plural(count, 'chip')}, and after {WAIT_SECONDS} s too few are free. {busy}."
            fix = "End that process if it is yours. `sudo tpuchat doctor` can name another user's."
            raise Failure(cause, fix)
        if busy != shown:
            on_wait(f"Waiting up to {WAIT_SECONDS} s for {plural(count, 'free chip')}. {(shown := busy)}.")
        time.sleep(_POLL_SECONDS)
    return block


def _take(nodes: list[str]) -> bool:
    """Reserve all of these chips, or none of them if any is reserved or in use."""
    with ExitStack() as taken:
        for node in nodes:
            marker = taken.enter_context(socket.socket(socket.AF_UNIX))
            try:
                marker.bind(_address(node))
            except OSError:
                return False
            marker.listen()  # So that `reserved_by` can ask who this is.
        if any(map(_is_in_use, nodes)):
            return False
        _held.push(taken.pop_all())
    return True


def _is_in_use(node: str) -> bool:
    """Whether another process has the chip open. The driver also knows of other users', and of one that is exiting."""
    if chips.holders({node}):
        return True
    try:
        os.close(os.open(node, os.O_RDWR))  # This opens the IOMMU group only, and does not reset the chip.
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM):
            raise Failure(f"You may not open the TPU chip {node}.", "`tpuchat doctor` gives the fix.") from error
        return error.errno == errno.EBUSY
    return False


def _describe_busy(nodes: dict[int, str]) -> str:
    """Say who has which of the chips."""
    indices_by_holder: dict[str, list[int]] = {}
    for index, node in nodes.items():
        if holder := next(iter(chips.holders({node})), None) or reserved_by(node):
            indices_by_holder.setdefault(str(holder), []).append(index)
        elif _is_in_use(node):
            indices_by_holder.setdefault("a process that is exiting, or another user's", []).append(index)
    described = (f"{chips.named(indices)} by {holder}" for holder, indices in indices_by_holder.items())
    return f"In use: {'; '.join(described)}"


def reserved_by(node: str) -> chips.Holder | None:
    """Return the tpuchat process that has reserved a chip, even if it is another user's."""
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as asker:
        asker.connect(_address(node))
        pid, _uid, _gid = struct.unpack("3i", asker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return chips.describe_process(pid)
    return None


def _address(node: str) -> str:
    return f"\0tpuchat:{node[-90:]}"  # An address has at most 107 bytes.
