"""tpuchat as it is installed outside a checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.driving import ROOT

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
