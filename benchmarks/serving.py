"""What the endpoint's benchmarks share."""

import os
import re
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.common import TPUCHAT


@contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[str, int]]:
    """Run `tpuchat serve`, and yield its base URL and pid once it is ready. Clients find the key in the environment."""
    os.environ["TPUCHAT_API_KEY"] = os.environ["OPENAI_API_KEY"] = secrets.token_hex()
    command = [*TPUCHAT, "serve", model, "--listen=0", "--device=cpu", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            url = re.search(r"http://\S+", server.stdout.readline())
            assert url, "The server did not start."
            yield url[0], server.pid
        finally:
            server.terminate()
