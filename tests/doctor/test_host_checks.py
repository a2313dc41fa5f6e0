"""The doctor on made-up hosts, duty cycles from a server of our own, and the compile cache."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.config.test_config import however_saved
from tests.support.driving import refusal, tpuchat, tpuchat_json, wait_for
from tests.tpu_sim import HAS_LIBTPU, made_up_host
from tpuchat import chips, doctor, gpus, paths, toolchain
from tpuchat.doctor import envfile, host, software, variables
from tpuchat.doctor.findings import Finding
from tpuchat.engine import compile_cache
from tpuchat.engine.backends import detect
from tpuchat.engine.backends.cpu.backend import CpuBackend
from tpuchat.engine.backends.tpu import duty_cycle
from tpuchat.protocol.records import RankReading

OLD_SCRIPT = """#!/bin/bash
# export XLA_SAVE_TENSORS_FILE=commented-out; it's gone
unset LD_PRELOAD
export XRT_TPU_CONFIG="localservice;0;localhost:51011" PJRT_DEVICE=TPU  # two at once
XLA_USE_BF16=1 \\
  python train.py XLA_IR_DEBUG=1
if true; then export TPU_VISIBLE_CHIPS='0,1'; fi
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH}:/opt/libtpu
TPU_LIBRARY_PATH = /gone/libtpu.so
cat <<END
it's XLA_HLO_DEBUG=1
END
export STAMP=$(touch RAN) MASTER_ADDR=localhost
"""


def problems(findings):
    return [(one.level, one.subject) for one in findings if one.level != "ok"]


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.slow
def test_a_troubled_host_gets_a_fix_for_each_finding_and_is_left_unchanged(tmp_path, hub):
    root = made_up_host(tmp_path / "host", nodes=3)
    (root / "proc/4242/fd").mkdir(parents=True)
    (root / "proc/4242/cmdline").write_bytes(b"python\0train.py\0")
    (root / "proc/4242/fd/7").symlink_to("/dev/vfio/1")
    before = snapshot(tmp_path)
    report = doctor.examine(root=root, environ=os.environ | {"CXX": "no-such-compiler"})
    assert (report.device, report.chips) == (None, 0)
    found = {one.subject: one for one in reversed(report.findings) if one.level != "ok"}
    if not HAS_LIBTPU:
        del found["versions"]  # The doctor rightly reports that libtpu is missing from this machine.
    assert found.keys() - {"disk"} == {
        "chips",
        "permissions",
        "busy",
        "TORCH_DEVICE_BACKEND_AUTOLOAD",
        "tcmalloc",
        "compiler",
        "hub",
    }
    assert found["chips"].message == "The PCI bus has 4 TPU v6e devices, and torch sees none."
    assert "pid 4242 (python train.py)" in found["busy"].message
    assert all(finding.fix for finding in found.values())
    assert snapshot(tmp_path) == before


def test_a_stale_lock_and_closed_nodes(tmp_path, monkeypatch):
    present = chips.on_the_bus(root := made_up_host(tmp_path / "host"))
    assert problems([*host.claims(present, root), *host.device_nodes(present, root)]) == []
    (root / "tmp/libtpu_lockfile").touch()
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root, as in CI, may open anything.
    assert problems([*host.claims(present, root), *host.device_nodes(present, root)]) == [
        ("warning", "lock"),
        ("error", "permissions"),
    ]


@pytest.mark.slow
def test_it_still_reports_when_importing_torch_aborts(tpu, hub):
    report = tpuchat_json("doctor", env={"TPU_LIBRARY_PATH": "/gone/libtpu.so"}, status=1)
    errors = {one["subject"]: one for one in report["findings"] if one["level"] == "error"}
    if not HAS_LIBTPU:
        del errors["versions"]
    assert (report["device"], report["chips"], sorted(errors)) == (None, None, ["TPU_LIBRARY_PATH", "torch"])
    assert "`import torch` aborts" in errors["torch"]["message"]


def test_versions_that_do_not_work_together(monkeypatch):
    assert problems(software.versions(on_tpu=False)) == []
    installed = software._installed
    monkeypatch.setattr(software, "_installed", lambda name: "2.9.1" if name == "torch" else installed(name))
    [finding] = [one for one in software.versions(on_tpu=False) if one.level == "error"]
    assert "2.9.1 is installed" in finding.message
    assert "pip install 'torch" in finding.fix


@however_saved
def test_an_old_script_is_read_and_never_run(tmp_path, save, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "setup.sh").write_bytes(save(OLD_SCRIPT))
    findings = variables.check(envfile.read(tmp_path / "setup.sh"), on_tpu=True)
    assert {one.subject: one.message.partition(") is ")[2].partition(":")[0] for one in findings} == {
        "LD_PRELOAD": "ignored",
        "XRT_TPU_CONFIG": "ignored",
        "PJRT_DEVICE": "ignored",
        "XLA_USE_BF16": "ignored",
        "TPU_VISIBLE_CHIPS": "honoured",
        "LD_LIBRARY_PATH": "ignored",
        "TPU_LIBRARY_PATH": "harmful",
        "MASTER_ADDR": "harmful",
    }
    assert not (tmp_path / "RAN").exists()


def test_an_unclosed_quote_is_named_rather_than_hiding_the_rest(tmp_path):
    (tmp_path / ".env").write_text("A=1\nB='open\nPJRT_DEVICE=TPU\n")
    assert "Line 2 of" in refusal(envfile.read, tmp_path / ".env")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("A=it's fine", "B=it's ok"),
        ('A=5" wide', 'B=3" tall'),
        ("A=the '80s", "B=the '90s"),
        ("A='open", "B=it's"),
        ("A=it's", "# don't"),
        ("A=a`b", "B=c`d"),
    ],
)
@pytest.mark.parametrize("line", ["PJRT_DEVICE=TPU", "export PJRT_DEVICE='TPU'", 'PJRT_DEVICE="TPU"  # old'])
def test_a_setting_between_two_loose_quotes_is_found(tmp_path, before, line, after):
    (path := tmp_path / ".env").write_text(f"{before}\n{line}\n{after}\nLAST=1")
    settings = envfile.read(path)
    assert [one for one in settings if one.name == "PJRT_DEVICE"] == [("PJRT_DEVICE", "TPU", f"{path}, line 2")]
    assert settings[-1] == ("LAST", "1", f"{path}, line 4")


@pytest.mark.parametrize("script", ['USAGE="Run:\nPJRT_DEVICE=TPU x\n"', "echo 'Run:\nPJRT_DEVICE=TPU x'"])
def test_text_that_is_quoted_over_several_lines_sets_nothing(tmp_path, script):
    (tmp_path / ".env").write_text(f"{script}\nLAST=1")
    assert {one.name for one in envfile.read(tmp_path / ".env")} - {"USAGE"} == {"LAST"}


@pytest.mark.parametrize(
    ("environ", "levels"),
    [
        ({"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}, []),
        ({"TPU_WORKER_ID": "1"}, ["warning"]),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "2"}, ["error"]),
        ({"TPU_WORKER_HOSTNAMES": "a,b,c", "TPU_WORKER_ID": "2"}, ["error"]),  # No slice has 12 chips.
        ({"TPU_WORKER_HOSTNAMES": "a,b,c,d"}, ["ok"]),
        ({"TPU_WORKER_HOSTNAMES": "WARNING: no hostnames, or IP addresses"}, []),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1", "TORCH_TPU_TOPOLOGY": "2,2,2"}, ["ok"]),
    ],
)
def test_an_incomplete_slice(environ, levels, tmp_path):
    present = chips.on_the_bus(made_up_host(tmp_path / "host"))
    assert [finding.level for finding in variables.slice_set_up(environ, present)] == levels


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_a_held_chip_is_an_error_only_when_no_other_is_free(tmp_path):
    present = chips.on_the_bus(root := made_up_host(tmp_path / "host", chips=2))
    write(root / "proc/4242/cmdline", "python\0\ntrain.py\0")
    (root / "proc/4242/fd").mkdir()
    for index, level, held in [(0, "warning", "chip 0"), (1, "error", "chips 0, 1")]:
        (root / f"proc/4242/fd/{index}").symlink_to(f"/dev/vfio/{index}")
        [finding] = host.claims(present, root)
        assert (finding.level, finding.message) == (level, f"In use: {held} by pid 4242 (python train.py).")


def test_the_fix_for_another_homes_engine_names_that_home():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"TPUCHAT_HOME": "/my home"}) as engine:
        fix = host._how_to_stop(chips.Holder(engine.pid, chips.TPUCHAT_ENGINE))
    assert fix.startswith("TPUCHAT_HOME='/my home' tpuchat engine stop")


def test_chips_that_the_host_lacks_are_not_also_called_honoured(tmp_path, monkeypatch):
    monkeypatch.setattr(software, "probe_torch", lambda _: software.TorchProbe("tpu", 4))
    monkeypatch.setattr(doctor.hub, "hub_access", lambda: Finding("ok", "hub", ""))
    report = doctor.examine(root=made_up_host(tmp_path / "host"), environ={"TPU_VISIBLE_DEVICES": "7"})
    assert [one.level for one in report.findings if "TPU_VISIBLE_DEVICES" in one.message] == ["error"]


def test_chips_with_no_vfio_node_are_told_from_those_on_another_driver(tmp_path):
    v6e, v4 = made_up_host(tmp_path / "v6e", nodes=0), made_up_host(tmp_path / "v4", "0x005e", nodes=0)
    write(v4 / "dev/accel0", "")
    [wrong_image], [other_driver] = (host.device_nodes(chips.on_the_bus(root), root) for root in (v6e, v4))
    assert "--version v2-alpha-tpuv6e" in wrong_image.message
    assert ("/dev/accel0" in other_driver.message, "modprobe" in other_driver.fix) == (True, False)


def test_hugepages_tcmalloc_and_pythons_headers(tmp_path, monkeypatch):
    def found():
        return problems([*host.hugepages(tmp_path), host.allocator({}, tmp_path), host.compiler(os.environ)])

    write(setting := tmp_path / "sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never")
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda _: str(tmp_path))
    assert found() == [("warning", "hugepages"), ("warning", "tcmalloc"), ("warning", "compiler")]
    assert "Python.h is missing, so the model runs eagerly" in CpuBackend().why_no_compiler()
    write(setting, "[always] madvise never")
    write(tmp_path / "usr/lib/x86_64-linux-gnu/libtcmalloc_minimal.so.4", "")
    write(tmp_path / "Python.h", "")
    assert (found(), CpuBackend().why_no_compiler()) == ([], None)


@pytest.mark.parametrize(
    ("torch_cuda", "driver", "environ", "cause", "fix"),
    [
        (None, "580.65.06", {}, "built without CUDA", "--force-reinstall torch==2."),
        ("13.0", None, {}, "driver is not loaded", "ubuntu-drivers"),
        ("13.0", "550.54.15", {}, "version 550, and this torch, built for CUDA 13.0, needs 580", "whl/cu126"),
        ("13.0", "470.82.01", {}, "version 470", "nvidia-driver-580"),
        ("12.6", "550.54.15", {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES hides it", "unset"),
    ],
)
def test_a_gpu_that_torch_cannot_use(tmp_path, torch_cuda, driver, environ, cause, fix):
    def found():
        return list(software.unused_gpu(software.TorchProbe("cpu", 0, torch_cuda), environ, tmp_path))

    write(tmp_path / "sys/bus/pci/devices/0/vendor", "0x10de\n")
    write(tmp_path / "sys/bus/pci/devices/0/class", "0x040300\n")  # A sound card.
    assert found() == []
    write(tmp_path / "sys/bus/pci/devices/0/class", "0x030200\n")
    if driver:
        about = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue Mar  5 22:23:56 UTC 2024\n"
        write(tmp_path / "proc/driver/nvidia/version", about + "GCC version:  gcc version 11.4.0\n")
    [finding] = found()
    assert (cause in finding.message, fix in finding.fix) == (True, True)


def test_the_cpu_is_never_taken_silently_on_a_host_with_a_gpu(monkeypatch):
    monkeypatch.setattr(gpus, "is_present", lambda _: True)
    assert detect.detect("auto").reason.startswith("this host has an NVIDIA GPU, but ")
    assert "Run: " in refusal(detect.detect, "cuda")


def test_duty_cycles_come_from_tpu_info_and_a_server_that_hangs_blocks_nothing():
    import grpc
    from tpu_info.proto import tpu_metric_service_pb2 as messages
    from tpu_info.proto import tpu_metric_service_pb2_grpc as service

    may_answer = threading.Event()

    class Metrics(service.RuntimeMetricServiceServicer):
        def GetRuntimeMetric(self, request, context):
            may_answer.wait()
            response = messages.MetricResponse()
            response.metric.metrics.add().gauge.as_double = 75.0
            return response

    server = grpc.server(ThreadPoolExecutor(2))
    service.add_RuntimeMetricServiceServicer_to_server(Metrics(), server)
    port = server.add_secure_port("127.0.0.1:0", grpc.local_server_credentials())
    server.start()
    readings = [RankReading(rank=rank, host="here", pid=pid, state="idle") for rank, pid in enumerate([1, os.getpid()])]
    answers = []
    cycles = duty_cycle.DutyCycles(
        lambda: answers[0] if answers else answers.append(duty_cycle.ask_tpu_info("v6e", port)) or answers[0]
    )
    try:
        assert [one.duty_cycle for one in cycles.add_to(readings)] == [None, None]
        may_answer.set()
        wait_for(lambda: cycles.add_to(readings) != readings)
        assert [one.duty_cycle for one in cycles.add_to(readings)] == [None, 0.75]  # Rank 1 has the port.
    finally:
        may_answer.set()
        server.stop(0)


@pytest.fixture
def start(monkeypatch, tmp_path):
    """The cache's part of an engine's start, with nothing set by the user."""

    def notices(**set_by_user):
        kept = {name: value for name, value in os.environ.items() if name not in compile_cache.VARIABLES}
        monkeypatch.setattr(os, "environ", kept | set_by_user)
        return list(compile_cache.turn_on(tmp_path / "scratch"))

    return notices


@pytest.mark.parametrize("damaged", [b"pro", b"PROGRAM"])
def test_a_damaged_cache_is_emptied_with_a_notice_and_a_copied_one_is_kept(start, damaged):
    assert start() == []
    (program := paths.compile_cache_folder() / "graphs/kernel.so").write_bytes(b"program")
    compile_cache.record_contents()
    os.utime(program, (1, 1))
    assert start() == []
    program.write_bytes(damaged)
    os.utime(program, (2, 2))
    assert "damaged (graphs/kernel.so)" in start()[0]
    assert not program.exists()


def test_an_unwritable_or_full_cache_costs_a_notice_and_the_users_own_is_kept(start, tmp_path, monkeypatch):
    assert start(TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "mine")) == []
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "mine")
    assert "cannot be written" in start(TORCHINDUCTOR_CACHE_DIR="/dev/null/graphs")[0]
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "scratch/graphs")
    monkeypatch.setattr(compile_cache, "_LEAST_FREE_BYTES", 2**70)
    assert "is on a disk with only" in start()[0]


def test_users_can_see_the_size_and_clear_it():
    (folder := paths.compile_cache_folder()).mkdir(parents=True)
    (folder / "program").write_bytes(bytes(2048))
    assert tpuchat_json("cache", "size")["bytes"] == 2048
    assert tpuchat("cache", "clear").stdout == "Freed 2.0 KiB.\n"
    assert not folder.exists()
