"""scripts/run on hosts with various Pythons. pip and uv are stand-ins that record how they were called."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.driving import ROOT
from tests.tpu_sim import made_up_host
from tpuchat import chips

# It runs the script's check on the real Python, after the given line has made that look like another one.
PYTHON = """#!/bin/bash
case "$1 $2" in
    "-c "*) exec {real} -I -c "import collections, sys; {pretence}"$'\\n'"$2" ;;
    "-V ") echo Python 3.11.0rc1 ;;
    "-m venv") rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python" ;;
    "-m pip")
        echo "pip ${{*:3}}" >>"$HOME/calls"
        case "$*" in
            *download.pytorch.org*) exit 1 ;;
            *--target*) mkdir -p "$6/bin" && cp "$HOME/uv" "$6/bin/" ;;
            *) printf '#!/bin/sh\\necho ran "$@"' >"${{0%/*}}/tpuchat"; chmod +x "${{0%/*}}/tpuchat" ;;
        esac ;;
esac
"""
UV = '#!/bin/bash\necho "uv $*" >>"$HOME/calls"; exec "$HOME/good" -m venv --clear "${@: -1}"\n'
AS_VERSION = "sys.version_info = collections.namedtuple('V', 'major minor micro releaselevel')"
PRETENCES = {
    "good": "pass",
    "old": f"{AS_VERSION}(3, 10, 12, 'final')",
    "candidate": f"{AS_VERSION}(3, 11, 0, 'candidate')",
    "without_venv": "sys.modules['ensurepip'] = None",
}


class Host:
    def __init__(self, home):
        self.home, self.clone = home, home / "clone"
        shutil.copytree(ROOT / "scripts", self.clone / "scripts")
        for name in ("pyproject.toml", "constraints.txt"):
            shutil.copy(ROOT / name, self.clone)
        scripts = {name: PYTHON.format(real=sys.executable, pretence=line) for name, line in PRETENCES.items()}
        for name, text in (scripts | {"uv": UV}).items():
            (home / name).write_text(text)
            (home / name).chmod(0o755)
        (home / "bin").mkdir()
        for tool in ("bash", "cat", "chmod", "cksum", "cp", "dirname", "grep", "mkdir", "rm", "uname"):
            (home / "bin" / tool).symlink_to(shutil.which(tool))

    def install(self, **pythons):
        for name, kind in pythons.items():
            shutil.copy(self.home / kind, self.home / "bin" / name.replace("_", "."))

    def run(self, **variables):
        (self.home / "calls").write_text("")
        env = {"HOME": str(self.home), "PATH": str(self.home / "bin"), **variables}
        done = subprocess.run([self.clone / "scripts/run", "doctor"], env=env, capture_output=True, text=True)
        done.calls = (self.home / "calls").read_text()
        return done


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.mark.parametrize("pythons", [{"python3": "old", "python3_11": "candidate"}, {"python3": "without_venv"}])
def test_with_no_python_that_works_uv_fetches_one(host, pythons):
    host.install(**pythons)
    done = host.run()
    assert done.stdout == "ran doctor\n", done.stderr
    assert re.search(r"--target \S+ uv\nuv venv .* --python 3.12 ", done.calls)
    again = host.run()
    assert (again.stdout, again.stderr, again.calls) == ("ran doctor\n", "", "")


def test_a_venv_that_does_not_work_is_replaced_by_one_from_a_python_that_does(host):
    host.install(python3="old", python3_13="good")
    subprocess.run([host.home / "candidate", "-m", "venv", "--clear", host.clone / ".venv"], check=True)
    for _ in range(2):
        done = host.run()
        assert (done.stdout, "will be replaced" in done.stderr, "uv " in done.calls) == ("ran doctor\n", True, False)
        (host.clone / ".venv/bin/python").unlink()  # As after an upgrade of the system.


@pytest.mark.skipif(sys.platform != "linux" or shutil.which("nvidia-smi"), reason="This needs Linux with no GPU")
def test_torchs_cpu_build_is_tried_first_and_the_default_index_takes_over(host):
    host.install(python3="good")
    done = host.run()
    first, second = done.calls.splitlines()
    assert (first.endswith("/whl/cpu torch"), "index-url" in second, done.stdout) == (True, False, "ran doctor\n")


def test_a_named_python_that_does_not_work_and_a_failed_fetch_get_clear_messages(host):
    host.install(python3="good")
    named = host.run(PYTHON=str(host.home / "candidate"))
    assert (named.returncode, "candidate: Python 3.11.0rc1. Name another" in named.stderr) == (1, True)
    host.install(python3="old")
    (host.home / "uv").write_text("#!/bin/bash\nexit 2")
    offline = host.run()
    assert (offline.returncode, "No Python could be fetched" in offline.stderr) == (1, True)


def test_it_knows_a_host_with_chips_or_a_gpu(tmp_path):
    def found(root):
        command = ["bash", "-c", 'source "$0"; has_tpu_chips "$1" && echo tpu; has_gpu "$1" && echo gpu']
        return subprocess.run([*command, ROOT / "scripts/setup.sh", root], capture_output=True).stdout.split()

    assert found(tmp_path) == []
    for generation in chips.GENERATIONS.values():
        assert found(made_up_host(tmp_path / generation.name, generation.pci_id)) == [b"tpu"]
    network_card = made_up_host(tmp_path / "other", chips=0) / "sys/bus/pci/devices/0000:00:00.0"
    assert found(tmp_path / "other") == []
    (network_card / "vendor").write_text("0x10de\n")
    (network_card / "class").write_text("0x030200\n")
    assert found(tmp_path / "other") == [b"gpu"]
