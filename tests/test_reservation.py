"""Choosing chips, and what libtpu is told about them, on made-up hosts."""

import errno
import os
import socket

import pytest

from tests.support.driving import refusal, wait_for
from tests.tpu_sim import made_up_host
from tpuchat import chips, libtpu_env, reservation, tcmalloc
from tpuchat.doctor.host import claims
from tpuchat.engine.backends.tpu.backend import TpuBackend


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Make this a host with the given chips, and return their nodes."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(reservation, "_POLL_SECONDS", 0)

    def with_chips(generation, count):
        present = [chips.Chip(chips.GENERATIONS[generation], str(tmp_path / str(index))) for index in range(count)]
        for index in range(count):
            (tmp_path / str(index)).touch()
        monkeypatch.setattr(chips, "on_the_bus", lambda: present)
        return [chip.node for chip in present]

    return with_chips


def refuse_to_open(monkeypatch, nodes, number):
    """Make the driver refuse whichever nodes are in the list at the time."""
    real_open = os.open

    def guarded(path, *arguments, **options):
        if path in nodes:
            raise OSError(number, os.strerror(number))
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", guarded)


def test_each_reservation_takes_the_first_free_run_of_chips(host, monkeypatch):
    host("v5e", 8)
    assert [reservation.reserve(count, pytest.fail) for count in (1, 4, 1)] == [[0], [4, 5, 6, 7], [1]]
    monkeypatch.setattr(reservation, "WAIT_SECONDS", 0)
    assert f"In use: chips 0, 1, 4, 5, 6, 7 by pid {os.getpid()} " in refusal(reservation.reserve, 4, pytest.fail)
    assert reservation.reserve(1, pytest.fail) == [2]  # The attempt that failed has kept nothing.


@pytest.mark.parametrize(("visible", "expected"), [("1,2,3", [2, 3]), ("1,2", [1, 2])])
def test_a_group_prefers_an_aligned_run_among_the_visible_chips(host, visible, expected):
    host("v5p", 4)
    os.environ["TPU_VISIBLE_DEVICES"] = visible
    said = []
    TpuBackend().reserve(2, said.append)
    assert (os.environ["TPU_VISIBLE_CHIPS"], said) == (",".join(map(str, expected)), [])  # No chip is in use.


def test_the_doctor_names_whoever_has_reserved_a_chip_however_often_it_is_asked(host, tmp_path):
    host("v5e", 1)
    reservation.reserve(1, pytest.fail)
    for _ in range(300):  # More than the socket's backlog.
        wait_for(lambda: reservation.reserved_by(str(tmp_path / "0")))
    [finding] = claims(chips.on_the_bus(), tmp_path)
    assert finding.message.startswith(f"In use: chip 0 by pid {os.getpid()} ")


def test_it_waits_and_says_so_while_the_driver_is_releasing_a_chip(host, monkeypatch):
    busy, said = host("v5e", 4)[2:], []
    refuse_to_open(monkeypatch, busy, errno.EBUSY)
    assert reservation.reserve(4, lambda message: (said.append(message), busy.pop())) == [0, 1, 2, 3]
    holder = "a process that is exiting, or another user's"
    assert said == [
        f"Waiting up to 60 s for 4 free neighbouring chips. In use: {which} by {holder}."
        for which in ("chips 2, 3", "chip 2")
    ]


def test_a_chip_that_may_not_be_opened_is_not_waited_for(host, monkeypatch):
    refuse_to_open(monkeypatch, host("v6e", 1), errno.EACCES)
    assert "You may not open the TPU chip" in refusal(reservation.reserve, 1, pytest.fail)


def test_a_reservation_is_a_name_that_ends_with_its_process(host):
    [node, _] = host("v5p", 2)
    with socket.socket(socket.AF_UNIX) as other_engine:
        other_engine.bind(reservation._address(node))
        assert reservation.reserve(1, pytest.fail) == [1]
    assert reservation.reserve(1, pytest.fail) == [0]


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"TPU_VISIBLE_DEVICES": "3, 2"}, [2, 3]),
        ({"TPU_VISIBLE_CHIPS": "1"}, [1]),
        ({"TPU_VISIBLE_DEVICES": "3", "TPU_VISIBLE_CHIPS": "1"}, [3]),
        ({"TPU_VISIBLE_DEVICES": ""}, [0, 1, 2, 3]),
    ],
)
def test_the_visible_chips(host, environ, expected):
    host("v6e", 4)
    os.environ.update(environ)
    assert reservation.reserve(len(expected), pytest.fail) == expected
    assert f"which has {len(expected)} visible" in refusal(reservation.reserve, 8, pytest.fail)


@pytest.mark.parametrize("value", ["4", "0,0", "-1", "all", ",", "0-3"])
def test_visible_chips_that_this_host_lacks_are_refused(host, value):
    host("v6e", 4)
    os.environ["TPU_VISIBLE_DEVICES"] = value
    assert "this host's chips are 0, 1, 2, 3" in refusal(reservation.reserve, 1, pytest.fail)


@pytest.mark.parametrize(("generation", "bounds"), [("v5e", "1,1,1"), ("v7", "1,1,1,1")])
def test_one_chip_is_a_whole_job(host, generation, bounds):
    host(generation, 8)
    libtpu_env.configure_single_chip()
    assert {os.environ[name] for name in libtpu_env.BOUNDS} == {bounds}


@pytest.mark.parametrize(("generation", "ranks", "topology"), [("v6e", 16, "4,4,1"), ("v7", 16, "2,2,2,2")])
def test_a_slice_needs_no_variables_from_the_user(host, generation, ranks, topology):
    host(generation, 4)
    libtpu_env.configure_slice(["a", "b"], 1, ranks)
    assert {name: value for name, value in os.environ.items() if "PYTEST" not in name} == {
        "TORCH_TPU_TOPOLOGY": topology,
        "TPU_WORKER_HOSTNAMES": "a,b",
        "TPU_WORKER_ID": "1",
        "NODE_RANK": "1",
    }
    libtpu_env.configure_local_group(4)  # The slice's topology would be wrong for this.
    assert "TORCH_TPU_TOPOLOGY" not in os.environ
    assert "Set TORCH_TPU_TOPOLOGY" in refusal(libtpu_env.configure_slice, ["a", "b", "c"], 0, 12)


def test_tcmalloc_is_preloaded_on_a_tpu_host_unless_the_user_chose_an_allocator(tmp_path):
    library = "/usr/lib/x86_64-linux-gnu/libtcmalloc_minimal.so.4"
    on_tpu, no_library = (made_up_host(tmp_path / name) for name in ("a", "b"))
    for root in (on_tpu, no_chips := tmp_path / "c"):
        (root / library[1:]).parent.mkdir(parents=True)
        (root / library[1:]).touch()
    assert [tcmalloc.preloaded({}, root) for root in (no_library, no_chips)] == [{}, {}]
    for given, expected in [("", library), ("libtrace.so", f"libtrace.so:{library}"), ("libjemalloc.so",) * 2]:
        assert tcmalloc.preloaded({b"LD_PRELOAD": given.encode()}, on_tpu) == {b"LD_PRELOAD": expected.encode()}
