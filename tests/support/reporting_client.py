"""python -m tests.support.reporting_client SETTINGS PROMPT...: a client that sends all its prompts at once.

It prints a line as each message is sent, is accepted by the engine, and gets its first token.
"""

import asyncio
import json
import sys

from tpuchat.config.settings import Settings
from tpuchat.session.session import Observer, Session


class Reporter(Observer):
    def __init__(self):
        self.changed, self._printed = asyncio.Event(), set()

    def report(self, *words):
        if words not in self._printed:
            self._printed.add(words)
            print(*words, flush=True)

    def engine_changed(self, event):
        self.changed.set()

    def reply_grew(self, message, reply):
        self.report("writing" if reply.token_ids else "accepted", message.id)

    def reply_ended(self, message, reply, refusal):
        self.changed.set()


async def main(settings, *prompts):
    session = Session(Settings.load(json.loads(settings)), reporter := Reporter())
    await session.start()
    for prompt in prompts:
        reporter.report("sent", session.send(prompt).id, prompt)
    while session.replies and not session.engine.problem:
        reporter.changed.clear()
        await reporter.changed.wait()
    await session.close(keep=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
