"""python -m benchmarks.app: what the app costs, in a real tmux, and searching a large history."""

import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from benchmarks.common import SMOL, TPUCHAT, fresh_home, report
from tpuchat.store.history import Chat, History, Message
from tpuchat.store.search import search

ROUNDS = 7
EMPTY_APP = """
from textual.app import App
from textual.widgets import Static
class Empty(App):
    def compose(self): yield Static("Ask anything")
Empty().run()
"""
ENGINE = ["--device", "cpu", "--compile", "always", "--keep", "--max-new-tokens", "160", "--drafting", "off"]
PROMPT = "Write a long story about a lighthouse keeper."
REPLY = "A **paragraph** with `code`.\n\n- one\n- two\n\n```python\nprint('x')\n```"


class Terminal:
    def __init__(self, home: Path) -> None:
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", str(home / "tmux")]
        self("start-server", ";", "set", "-s", "exit-empty", "off")

    def __call__(self, *arguments: str) -> str:
        return subprocess.run([*self._tmux, *arguments], capture_output=True, text=True, check=True).stdout

    def open(self, *command: str) -> float:
        """Seconds to the first paint."""
        started = time.perf_counter()
        self.app = psutil.Process(
            int(self("new", "-d", "-x140", "-y40", "-P", "-F#{pane_pid}", f"exec {shlex.join(command)}"))
        )
        self.wait_for("Ask anything", 0.01)
        return time.perf_counter() - started

    def wait_for(self, text: str, pause: float) -> None:
        while text not in self("capture-pane", "-p"):
            time.sleep(pause)

    def stream_a_reply(self) -> float:
        """The share of a core that the app takes while the reply is written."""
        self.wait_for("● Ready", 0.1)
        self("send-keys", PROMPT, "Enter")
        self.wait_for("◐ Writing", 0.2)
        self.app.cpu_percent()
        time.sleep(1.5)
        share = self.app.cpu_percent() / 100
        self.wait_for("● Ready", 1)
        return share

    def close(self) -> None:
        self("send-keys", "C-q")
        with suppress(psutil.NoSuchProcess):
            while self.app.status() != psutil.STATUS_ZOMBIE:  # tmux may be slow to reap it.
                time.sleep(0.05)


def save_chat(history: History, texts: list[str]) -> None:
    messages: list[Message] = []
    for place, text in enumerate(texts):
        messages.append(Message(("user", "assistant")[place % 2], text, messages[-1].id if messages else None))
    history.save(Chat(title=texts[0][:40], leaf_id=messages[-1].id), messages)


def speed_of_ask() -> float:
    command = [*TPUCHAT, "ask", PROMPT, "-m", SMOL, *ENGINE, "--json"]
    reply = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    return json.loads(reply)["timings"]["decode_tokens_per_s"]


def in_the_terminal(terminal: Terminal, history: History) -> None:
    speed_of_ask()
    paints, speeds, openings, streams = [], [], [], []
    for _ in range(ROUNDS):
        ours = terminal.open(*TPUCHAT, SMOL, *ENGINE)
        terminal.stream_a_reply()
        terminal.close()
        speeds.append((history.reply(history.chats(1)[0].leaf_id).timings.decode_tokens_per_s, speed_of_ask()))
        paints.append((ours, terminal.open(sys.executable, "-c", EMPTY_APP)))
        terminal.close()
    report("seconds to the first paint, against an empty Textual app", *zip(*paints, strict=True))
    report("tokens a second in the app, against ask", *zip(*speeds, strict=True))
    for _ in range(3):
        for length in (1000, 20):
            save_chat(history, ["Go on.", REPLY] * (length // 2))
            openings.append(terminal.open(*TPUCHAT, SMOL, *ENGINE, "--continue"))
            streams.append(terminal.stream_a_reply())
            terminal.close()
    report("seconds to open a chat of 1,000 messages, against one of 20", openings[::2], openings[1::2])
    report("the app's share of a core during a reply in it", streams[::2], streams[1::2])


def searching(history: History) -> None:
    """Words with a Zipf distribution, 60 to a message. Each search is typed letter by letter."""
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlucmfwypvbgkqjxz", k=chance.randint(2, 9))) for _ in range(30_000)]
    stream = iter(chance.choices(words, [1 / rank for rank in range(1, 30_001)], k=6_000_000))
    with history.writing():
        for _ in range(2000):
            save_chat(history, [" ".join(next(stream) for _ in range(60)) for _ in range(50)])
    seconds = []
    for text in (f"{words[0]} {words[1]}", words[50], words[20_000], "llama-3", '"C++"', "很好"):
        for length in range(1, len(text) + 1):
            started = time.perf_counter()
            search(history, text[:length], 100)
            seconds.append(time.perf_counter() - started)
    median, slowest = 1000 * statistics.median(seconds), 1000 * max(seconds)
    print(f"ms to search 100,000 messages: median {median:.1f}, slowest {slowest:.1f}")


if __name__ == "__main__":
    os.environ.pop(
        "PYTHONDONTWRITEBYTECODE", None
    )  # Otherwise our code is compiled at each start, and Textual's is not.
    with fresh_home() as folder, closing(History()) as saved:
        tmux = Terminal(folder)
        try:
            in_the_terminal(tmux, saved)
        finally:
            tmux("kill-server")
            subprocess.run([*TPUCHAT, "engine", "stop"], capture_output=True, check=True)
        searching(saved)
