"""python -m benchmarks.lm_eval_agreement [MODEL]: lm-eval through the endpoint, against its own `hf` backend.

It needs `pip install 'lm-eval[api]'`. Both sides run in float32, on two small tasks that are written here.
"""

import json
import sys
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

from benchmarks.common import SMOL, fresh_home
from benchmarks.serving import serving

TOLERANCE = 1e-3
QUESTIONS = {
    "The capital of France is": ["Paris", "Lyon", "a city on the Seine", "Zürich"],
    "One, two, three,": ["four", "four, five, six", "banana", "五"],
    "Water freezes at zero degrees": ["Celsius", "Celsius.", "Kelvin", "of longitude"],
    "The opposite of hot is": ["cold", "warm", "not hot 🙂", "Tuesday"],
    "def add(a, b):\n    return": ["a + b", "a - b", "None", "a + b\n"],
    "The Rhine rises in the Alps and flows north. " * 30 + "The Rhine rises in the": ["Alps", "sea", "east", "Andes"],
    # The first of these is the model's whole answer, so the one token that is generated after it is an EOS.
    "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nI'm ready to help.": [
        "What's the name of the project you'd like to work on?",
        "Yes.",
    ],
}
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]},
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder: Path) -> None:
    data = folder / "questions.jsonl"
    data.write_text("\n".join(json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS.items()))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)}}
    for name, task in TASKS.items():
        target = 0 if name == "choose" else "{{choices[0]}}"
        config = {"task": name, "test_split": "test", "doc_to_text": "text", "doc_to_target": target}
        (folder / f"{name}.yaml").write_text(json.dumps(config | source | task))


def responses(folder: Path, backend: str, **arguments: Any) -> dict[str, list[Any]]:
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    results = lm_eval.simple_evaluate(backend, arguments, list(TASKS), device="cpu", task_manager=manager)
    return {name: [one for sample in results["samples"][name] for one in sample["filtered_resps"]] for name in TASKS}


def main(model: str, folder: Path) -> None:
    write_tasks(folder)
    theirs = responses(folder, "hf", pretrained=model, dtype="float32")
    with serving(model, "--dtype=float32") as (url, _):
        for batching in ({"batch_size": 1}, {"batch_size": 4, "num_concurrent": 3}):
            ours = responses(folder, "local-completions", model=model, base_url=f"{url}/completions", **batching)
            pairs = list(zip(ours["choose"], theirs["choose"], strict=True))
            largest = max(abs(our[0] - their[0]) for our, their in pairs)
            greedy = sum(their[1] for _, their in pairs)
            print(f"{batching}: {len(pairs)} log-likelihoods, {greedy} of them greedy, differ by at most {largest:.1e}")
            assert largest < TOLERANCE
            assert all(our[1] == their[1] for our, their in pairs), "They disagree on which are greedy."
            assert ours["write"] == theirs["write"], (ours["write"], theirs["write"])
            print(f"{batching}: the greedy flags and the {len(ours['write'])} generated texts are the same")


if __name__ == "__main__":
    with fresh_home() as home:
        main(sys.argv[1] if sys.argv[1:] else SMOL, home)
