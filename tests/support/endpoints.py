"""Running the endpoint: as the command that users run, or inside a test's own event loop."""

import os
import re
import subprocess
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import openai

from tests.support.driving import PATIENCE, TPUCHAT, chatting
from tpuchat.serve.address import Address
from tpuchat.serve.endpoint import Endpoint

KEY = "key-of-the-tests"


@contextmanager
def serving(home, *arguments, key=KEY, env=None):
    """`tpuchat serve` on a free port, once it has said how to connect. Its stderr goes to `log`."""
    env = os.environ | (env or {}) | {"TPUCHAT_HOME": str(home)} | ({"TPUCHAT_API_KEY": key} if key else {})
    log = home / "serve.log"
    with log.open("w") as stderr:
        command = [*TPUCHAT, "serve", "--listen=0", *arguments]
        process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=stderr, text=True)
    with process:
        try:
            banner = "".join(process.stdout.readline() for _ in range(6))
            assert "ssh -N -L" in banner, log.read_text()
            url = re.search(r"http://\S+", banner)[0]
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
                yield SimpleNamespace(process=process, banner=banner, url=url, log=log, client=client)
        finally:
            process.terminate()
            process.wait(PATIENCE)
    assert "Traceback" not in log.read_text()


def async_client(endpoint):
    return openai.AsyncOpenAI(base_url=endpoint.listener.base_url, api_key=endpoint.key.secret, max_retries=0)


@asynccontextmanager
async def serving_here(**settings):
    """An endpoint that shares a session with the test, as it does with the app."""
    async with chatting(**settings) as session:
        endpoint = Endpoint(Address.parse("0"))
        endpoint.start(session, lambda: session.settings)
        try:
            await session.ready()
            async with async_client(endpoint) as client:
                yield SimpleNamespace(session=session, endpoint=endpoint, traffic=endpoint.traffic, client=client)
        finally:
            await endpoint.stop()
