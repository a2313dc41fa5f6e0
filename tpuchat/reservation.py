"""Chooses free TPU chips for this process, and keeps other tpuchat processes from choosing them too.

libtpu opens a chip seconds or minutes after it was chosen. Until then, and for as long as this process lives, an
abstract Unix socket stands for the chip. It works across users, needs no file, and the kernel frees it on any exit.
"""

import errno
import os
import shlex
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from tpuchat import chips
from tpuchat.errors import Failure
from tpuchat.text import plural

WAIT_SECONDS = 60  # After a kill, chips are reported to stay busy for up to 30 s.
_POLL_SECONDS = 1
DOCTOR_AS_ROOT = shlex.join(["sudo", sys.executable, "-m", "tpuchat", "doctor"])  # sudo's PATH lacks the venv.


def reserve(count: int, on_wait: Callable[[str], None]) -> list[int]:
    """Reserve `count` neighbouring chips among the visible ones, and return their indices.

    If they are not free, this waits for a while, and tells `on_wait` who has them whenever that changes.
    """
    nodes = chips.visible_nodes(chips.on_the_bus(), os.environ)
    candidates = _candidates(list(nodes), count)
    wanted = "a free chip" if count == 1 else f"{count} free neighbouring chips"
    deadline, last_told = time.monotonic() + WAIT_SECONDS, ""
    while True:
        for indices in candidates:
            if _take([nodes[index] for index in indices]):
                return indices
        in_use = _describe_busy(nodes)
        if time.monotonic() > deadline:
            fix = f"End that process if it is yours. To name another user's, run: {DOCTOR_AS_ROOT}"
            raise Failure(f"The model needs {wanted}, and has waited {WAIT_SECONDS} s. In use: {in_use}.", fix)
        if in_use and in_use != last_told:
            on_wait(f"Waiting up to {WAIT_SECONDS} s for {wanted}. In use: {in_use}.")
            last_told = in_use
        time.sleep(_POLL_SECONDS)


def first_choice(count: int) -> list[int]:
    """Return the chips that `reserve` takes if all are free."""
    return _candidates(list(chips.visible_nodes(chips.on_the_bus(), os.environ)), count)[0]


def _candidates(visible: list[int], count: int) -> list[list[int]]:
    """Ranks must be wired to each other, so a group takes an aligned run of chips, such as 0-3 or 4-7.

    If the user has left no such run visible, we trust that the first of their chips are wired.
    """
    if len(visible) < count:
        cause = f"The model needs {plural(count, 'chip')} on this host, which has {len(visible)} visible."
        raise Failure(cause, "Check TPU_VISIBLE_DEVICES.")
    runs = (list(range(first, first + count)) for first in visible if first % count == 0)
    return [run for run in runs if set(run) <= set(visible)] or [visible[:count]]


def _take(nodes: list[str]) -> bool:
    """Reserve all of these chips, or none of them if any is reserved or in use."""
    with ExitStack() as taken:
        markers = [taken.enter_context(socket.socket(socket.AF_UNIX)) for _ in nodes]
        try:
            for marker, node in zip(markers, nodes, strict=True):
                marker.bind(_address(node))
        except OSError:
            return False
        if any(map(_is_in_use, nodes)):
            return False
        taken.pop_all()
    for marker in markers:
        marker.listen()
        threading.Thread(target=_answer_forever, args=[marker], daemon=True).start()
    return True


def _answer_forever(marker: socket.socket) -> None:
    """Keep the socket open. By connecting to it, `reserved_by` learns this process's pid from the kernel."""
    while True:
        marker.accept()[0].close()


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
    held = chips_by_holder(nodes)
    described = [f"{chips.named(indices)} by {holder}" for holder, indices in held.items()]
    explained = {index for indices in held.values() for index in indices}
    if others := [index for index, node in nodes.items() if index not in explained and _is_in_use(node)]:
        described.append(f"{chips.named(others)} by a process that is exiting, or another user's")
    return "; ".join(described)


def chips_by_holder(nodes: dict[int, str], root: Path = Path("/")) -> dict[chips.Holder, list[int]]:
    """Group chips by the process that has them open, as far as this user can see, or else has reserved them."""
    held: dict[chips.Holder, list[int]] = {}
    for index, node in nodes.items():
        if holder := next(iter(chips.holders({node}, root)), None) or reserved_by(node):
            held.setdefault(holder, []).append(index)
    return held


def reserved_by(node: str) -> chips.Holder | None:
    """Return the tpuchat process that has reserved a chip, even if it is another user's."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as asker:
        asker.setblocking(False)  # The holder may be frozen.
        asker.connect(_address(node))
        pid, _uid, _gid = struct.unpack("3i", asker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return chips.describe_process(pid)
    return None


def _address(node: str) -> str:
    return f"\0tpuchat:{node[-90:]}"  # An address has at most 107 bytes.
