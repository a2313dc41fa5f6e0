import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TPUCHAT = [sys.executable, "-m", "tpuchat"]


@contextmanager
def fresh_home() -> Iterator[Path]:
    """With empty compile caches: Inductor keeps its precompiled headers under TMPDIR."""
    with tempfile.TemporaryDirectory() as home:
        before = dict(os.environ)
        os.environ.update(TPUCHAT_HOME=home, TMPDIR=home, PYTHONPATH=str(Path(__file__).parents[1]))
        try:
            yield Path(home)
        finally:
            os.environ.clear()
            os.environ.update(before)


def seconds_to_first_output(*command: str) -> float:
    with fresh_home():
        started = time.perf_counter()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as child:
            assert child.stdout.read(1)
            seconds = time.perf_counter() - started
            child.stdout.read()
        return seconds


def report(measure: str, ours: Sequence[float], theirs: Sequence[float]) -> None:
    """Medians, and the median and range of the rounds' own ratios."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    figures = f"{statistics.median(ours):.4g} against {statistics.median(theirs):.4g}"
    print(
        f"{measure}: {figures}, {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})", flush=True
    )
