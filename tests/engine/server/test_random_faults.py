"""Random requests, stalls, hangups and kills against a real engine, in rounds that each end with a check.

The seed fixes the faults and the pauses between them, but not how far the engine has got by then. For a long run:
TPUCHAT_FAULTS=300 TPUCHAT_FAULT_SEED=1 scripts/test tests/engine/server/test_random_faults.py -rP
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import torch

from tests.support import tiny
from tests.support.driving import PATIENCE, ROOT, has_ended, tpuchat, tpuchat_json, wait_for
from tpuchat.client import process
from tpuchat.store.history import History

HARMLESS = ["stall a client", "hang up a client", "kill a client", "stall a rank", "stall the front"]
FATAL = ["kill a rank", "kill the front", "stop the engine"]  # Only these may cost a reply its end.


class Client:
    def __init__(self, settings, prompts):
        command = [sys.executable, "-m", "tests.support.reporting_client", json.dumps(settings), *prompts]
        self.process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self._lines = []

    def wait_for(self, event):
        for line in self.process.stdout:
            self._lines.append(line)
            if line.startswith(event):
                return

    def accepted_prompts(self):
        """Wait for the client to end, and return the prompts that the engine accepted, by the id of their reply."""
        self.process.wait(PATIENCE)
        with self.process:
            lines = [line.split(maxsplit=2) for line in self._lines + self.process.stdout.readlines()]
            assert self.process.stderr.read() == ""
        prompts = {line[1]: line[2].strip() for line in lines if line[0] == "sent"}
        return {line[1]: prompts[line[1]] for line in lines if line[0] != "sent"}


class Round:
    def __init__(self, dice, settings):
        self._dice, self._settings = dice, settings
        self.clients, self.faults, self._stalled = [], [], []

    def play(self, fault_count):
        dice = self._dice
        for _ in range(dice.randint(1, 3)):
            self._start_client()
        dice.choice(self.clients).wait_for(dice.choice(["sent", "accepted", "writing", "writing"]))
        try:
            for _ in range(fault_count):
                self._strike(dice.choice(FATAL if dice.random() < 0.2 else HARMLESS))
                time.sleep(dice.expovariate(10))
                if dice.random() < 0.2:
                    self._start_client()
        finally:
            for stalled in self._stalled:
                with suppress(psutil.NoSuchProcess):
                    stalled.resume()

    def _start_client(self):
        dice = self._dice
        prompts = [tiny.words(dice.randint(1, 20), seed=dice.random()) for _ in range(dice.randint(1, 3))]
        self.clients.append(Client(self._settings | {"max_new_tokens": dice.randint(1, 200)}, prompts))

    def _strike(self, fault):
        """A fault that finds nothing to strike is not counted."""
        action, target = fault.split()[0], fault.split()[-1]
        engine, which = process.family(), self._dice.random()
        clients = [psutil.Process(one.process.pid) for one in self.clients if one.process.poll() is None]
        if not (victims := {"client": clients, "rank": engine[1:]}.get(target, engine[:1])):
            return
        victim = victims[int(which * len(victims))]
        with suppress(psutil.NoSuchProcess):
            if action == "stop":
                tpuchat("engine", "stop")
            else:
                victim.send_signal({"stall": signal.SIGSTOP, "hang": signal.SIGHUP, "kill": signal.SIGKILL}[action])
            self._stalled += [victim] if action == "stall" else []
            self.faults.append(fault)


def check_reply(reply_id, prompt, faults, folder):
    """Return how the reply ended, having checked that it is in the history and is as whole as these faults allow."""
    history, (model, tokenizer) = History(), tiny.reference(folder)
    [(chat_id,)] = history.rows("SELECT chat_id FROM messages WHERE id = ?", reply_id)
    messages = {message.id: message for message in history.messages(chat_id)}
    assert messages[messages[reply_id].parent_id].content == prompt

    reply = history.reply(reply_id)
    if reply.token_ids:
        logits = model(torch.tensor([reply.prompt_token_ids + reply.token_ids])).logits[0]
        logits = logits[len(reply.prompt_token_ids) - 1 : -1].detach()
        chosen = logits.gather(1, torch.tensor(reply.token_ids)[:, None])[:, 0]
        assert (logits.max(1).values - chosen).max() < 1e-3
        assert messages[reply_id].content == tokenizer.decode(reply.token_ids)
    if reply.finish_reason == "length":
        assert len(reply.token_ids) == reply.sampling.max_new_tokens
        return "whole"
    assert set(faults) & set(FATAL), reply
    if reply.finish_reason is None:  # The front died, and so did the client that would have marked it as stopped.
        assert {"kill the front", "stall the front"} & set(faults), reply
        return "unfinished"
    assert reply.notices, "A reply that was cut short must say why"
    return "cut short"


def processes_of(home):
    found = []
    for one in psutil.process_iter():
        with suppress(psutil.Error):
            if one.environ().get("TPUCHAT_HOME") == str(home) and one.pid != os.getpid() and not has_ended(one.pid):
                found.append(one)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "short_run"), [(1, 15), (2, 5)])
def test_no_accepted_message_is_lost_and_no_process_is_left(saved, home, ranks, short_run):
    dice = random.Random(int(os.environ.get("TPUCHAT_FAULT_SEED", 0)))
    settings = {"model": saved("llama"), "device": "cpu", "compile": "never", "tp": ranks}
    faults, endings = Counter(), Counter()
    while faults.total() < int(os.environ.get("TPUCHAT_FAULTS", short_run)):
        (played := Round(dice, settings)).play(dice.randint(1, 4))
        accepted = [client.accepted_prompts() for client in played.clients]
        wait_for(lambda: not tpuchat_json("engine", "status")["busy"])
        faults.update(played.faults)
        for prompts in accepted:
            endings.update(check_reply(*item, played.faults, saved("llama")) for item in prompts.items())
        wait_for(lambda: set(processes_of(home)) <= set(process.family()))
    tpuchat("engine", "stop")
    assert processes_of(home) == []
    assert endings["whole"] > 0
    print(f"Faults: {dict(faults)}\nReplies: {dict(endings)}")
