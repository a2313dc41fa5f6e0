"""Driving the installed app in a real tmux, on a socket of its own."""

import shlex
import subprocess

from tests.support.driving import TPUCHAT, wait_for


class Terminal:
    def __init__(self, folder):
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", f"{folder}/socket"]

    def __call__(self, *arguments, check=True):
        return subprocess.run([*self._tmux, *arguments], capture_output=True, text=True, check=check).stdout

    def open(self, *arguments):
        """Returns the app's pid."""
        self("start-server", ";", "set", "-s", "exit-empty", "off", ";", "set", "-s", "set-clipboard", "on")
        command = f"exec {shlex.join([*TPUCHAT, *arguments])}"
        pid = int(self("new-session", "-d", "-x80", "-y24", "-P", "-F", "#{pane_pid}", command))
        self.sees("╰─")
        return pid

    def type(self, *keys):
        self("send-keys", *keys)

    def sees(self, text):
        wait_for(lambda: text in self("capture-pane", "-p"))
