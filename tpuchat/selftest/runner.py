"""Runs the checks one by one in a temporary home, so that the user's engine, history and caches are left alone."""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tpuchat import paths
from tpuchat.engine import compile_cache
from tpuchat.errors import Failure, summarize
from tpuchat.protocol.options import EngineOptions
from tpuchat.selftest.checks import CHECKS, Skipped
from tpuchat.selftest.engines import Engines
from tpuchat.selftest.report import Check, anonymized


async def run_checks(
    names: Sequence[str],
    asked_for: EngineOptions,
    timeout_s: float,
    on_activity: Callable[[str], None],
    on_check: Callable[[Check], None],
) -> list[str]:
    """Pass each result to `on_check` as it comes, and return the engine's notices."""
    with _temporary_home() as home:
        engines = Engines(home / "models", asked_for, on_activity)
        try:
            for name in names:
                on_check(await _run(name, engines, timeout_s))
        finally:
            await engines.stop()
    return list(dict.fromkeys(map(anonymized, engines.notices)))


def log_file() -> Path:
    """Where the log of the latest selftest's engines is kept."""
    return paths.run_folder() / "selftest.log"


async def _run(name: str, engines: Engines, timeout_s: float) -> Check:
    started, ok, skipped = time.monotonic(), False, False
    try:
        async with asyncio.timeout(timeout_s):
            detail = await CHECKS[name](engines)
        ok = True
    except Skipped as reason:
        detail, ok, skipped = str(reason), True, True
    except TimeoutError:
        detail = f"It did not finish in {timeout_s:g} s. The last activity was: {engines.activity}."
    except Failure as failure:
        detail = failure.problem.cause
    except Exception as error:
        detail = f"{type(error).__name__}: {summarize(error)}"
    if not ok:
        await engines.stop()  # The next check gets a new one.
    return Check(name, ok, detail if ok else anonymized(detail), round(time.monotonic() - started, 1), skipped)


@contextmanager
def _temporary_home() -> Iterator[Path]:
    environment, kept_log = dict(os.environ), log_file()
    kept_log.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="tpuchat-selftest-") as home:
        # The caches must start empty, and the group must be on this host alone.
        for name in (*compile_cache.VARIABLES, "TPU_WORKER_HOSTNAMES"):
            os.environ.pop(name, None)
        os.environ.update(TPUCHAT_HOME=home, HF_HUB_OFFLINE="1")
        try:
            yield Path(home)
        finally:
            with suppress(OSError):
                shutil.copyfile(paths.log_file(), kept_log)
            os.environ.clear()
            os.environ.update(environment)
