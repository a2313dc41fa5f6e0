"""tpuchat as it is installed outside a checkout, and the scripts that set a checkout up."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.doctor.test_host_checks import made_up_host
from tests.support.driving import ROOT
from tpuchat import chips

OPEN_THE_APP = """
import asyncio, sys, tpuchat
from tpuchat.cli import cli
from tpuchat.config.settings import Settings
from tpuchat.session.session import Observer, Session
from tpuchat.tui.app import ChatApp

async def main():
    async with (app := ChatApp(Session(Settings.load({"theme": "light", "model": "/nowhere"}), Observer()))).run_test():
        print(tpuchat.__file__, app.theme, app.crash, "torch" in sys.modules)

for name in cli.list_commands(None):
    cli.get_command(None, name)
asyncio.run(main())
"""


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


@pytest.mark.slow
def test_a_wheel_built_from_a_git_url_holds_every_file_and_works_without_torch(tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(
        ROOT, clone, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *command, cwd=clone)
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "--no-cache-dir", "-w", tmp_path, f"git+file://{clone}")
    [wheel] = tmp_path.glob("*.whl")
    in_tree = {
        os.path.relpath(f"{top}/{name}", clone)
        for top, _, names in os.walk(clone / "tpuchat", followlinks=True)
        for name in names
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == in_tree

    run(*pip, "install", "--no-deps", "--target", site := tmp_path / "site", wheel)
    outside = {"cwd": "/", "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", OPEN_THE_APP, **outside).split() == [
        str(site / "tpuchat/__init__.py"),
        "light",
        "None",
        "False",
    ]
    assert run(site / "bin/tpuchat", "--version", **outside).startswith("tpuchat 0.")


def test_a_python_that_is_too_old_gets_a_clear_message(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (old := tmp_path / "python").write_text('#!/bin/sh\n[ "$1" = -V ] && echo Python 3.10.12\n')
    old.chmod(0o755)
    done = subprocess.run(
        [tmp_path / "scripts/run"], env=os.environ | {"PYTHON": str(old)}, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert f"needs Python 3.11 or newer, and {old} is Python 3.10.12" in done.stderr


def test_the_run_script_knows_a_host_with_chips(tmp_path):
    def has_chips(root):
        return (
            subprocess.run(
                ["bash", "-c", 'source "$0"; has_tpu_chips "$1"', ROOT / "scripts/setup.sh", root]
            ).returncode
            == 0
        )

    assert (has_chips(made_up_host(tmp_path / "host")), has_chips(tmp_path)) == (True, False)
    ids = set(re.findall(r"0x1ae0 (0x\w+)", (ROOT / "scripts/setup.sh").read_text()))
    assert ids == {generation.pci_id for generation in chips.GENERATIONS.values()}
