"""python -m benchmarks.rendering: the CPU time and the memory that it takes to stream one very long block of text.

Each text arrives 100 characters at a time, in a process of its own.
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor

from tpuchat.tui import markdown

WIDTH = 100
CHARACTERS_PER_UPDATE = 100
TEXTS = {  # How each text opens, what it repeats, and its full length.
    "one line in a fence": ("```json\n", '{{"id":{0},"ok":true}},', 60_000),
    "one paragraph": ("", "and then step {0} is **done** so ", 100_000),
    "reasoning": ("", "and then step {0} is done so ", 100_000),
    "many lines in a fence": ("```python\n", "x{0} = f(x, 'a')\n", 60_000),
    "one list": ("", "- item {0} of the list\n", 60_000),
    "one table": ("|a|b|\n|-|-|\n", "| row {0} | a cell |\n", 60_000),
}


def measure(name: str, length: int) -> tuple[float, float]:
    """Return the CPU seconds, and by how many MB the process's peak memory grew."""
    opening, unit, _ = TEXTS[name]
    source = (opening + "".join(map(unit.format, range(length // 10))))[:length]
    document = markdown.Document(WIDTH)
    draw = (lambda text: markdown.plain_lines(text, WIDTH)) if name == "reasoning" else document.lines
    draw(source[:CHARACTERS_PER_UPDATE])
    before_kb, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    for end in range(CHARACTERS_PER_UPDATE, length + 1, CHARACTERS_PER_UPDATE):
        draw(source[:end])
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kb) / 1000


if __name__ == "__main__":
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, (_, _, full_length) in TEXTS.items():
            for length in (full_length // 10, full_length):
                seconds, megabytes = pool.submit(measure, name, length).result()
                print(f"{name:<22} {length:>7,} characters {seconds:7.2f} s {megabytes:6.0f} MB", flush=True)
