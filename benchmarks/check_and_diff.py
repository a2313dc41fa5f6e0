"""Peak memory and time of `tpuchat check` and `tpuchat diff`, on random Llamas whose sizes are ten times apart.

    python -m benchmarks.check_and_diff [--layers 12] [--hidden 576] [--format safetensors|bin]

The two models have the same largest tensor, which is SmolLM2-135M's embedding, and the second has ten times the bytes.
Memory is given beyond that of a process that only imports what the command imported, and time is the median of three
runs, after those imports. The files have just been written, so they are read from the page cache.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.common import SMOL, fresh_home

MB = 1e6
# It runs tpuchat, and writes down the modules that were imported by the end.
RUN = """
import atexit, json, sys
atexit.register(lambda path=sys.argv.pop(1): json.dump(list(sys.modules), open(path, "w")))
from tpuchat.cli import main
main()
"""
IMPORT = """
import contextlib, importlib, json, sys
for name in json.load(open(sys.argv[1])):
    with contextlib.suppress(Exception):
        name.endswith("__main__") or importlib.import_module(name)
"""
# It follows IMPORT, runs tpuchat, and ends its standard error with the seconds that took.
TIME = """
import atexit, time
atexit.register(lambda started=time.perf_counter(): print(time.perf_counter() - started, file=sys.stderr))
del sys.argv[1]
from tpuchat.cli import main
main()
"""


class Finished(NamedTuple):
    peak_bytes: int
    errors: str


def run(code: str, *arguments: object) -> Finished:
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        errors = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, f"{arguments} failed: {errors}"
    return Finished(usage.ru_maxrss * 1024, errors)


def write_models(folder: Path, layers: int, hidden: int, file_format: str) -> None:
    """Write `small` and `large`, each as `before`, `after` and `lora`, and their sizes."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    def skeleton(count: int) -> torch.nn.Module:
        sizes = {"hidden_size": hidden, "intermediate_size": hidden * 8 // 3, "num_hidden_layers": count}
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SMOL, **sizes), dtype=torch.bfloat16)

    small = skeleton(layers).num_parameters()
    per_layer = skeleton(layers + 1).num_parameters() - small
    tokenizer, sizes = AutoTokenizer.from_pretrained(SMOL), {}
    for size, count in {"small": layers, "large": layers + round(9 * small / per_layer)}.items():
        model = skeleton(count)
        shapes = {name: weight.shape for name, weight in model.named_parameters()}
        for side in ("before", "after"):
            values = {shape: (torch.randn(shape) * 0.02 + (len(shape) == 1)).bfloat16() for shape in {*shapes.values()}}
            state, path = {name: values[shape].clone() for name, shape in shapes.items()}, folder / size / side
            tokenizer.model_max_length -= 1  # diff would not load two tokenizers whose files are the same.
            for part in (model.config, tokenizer, GenerationConfig.from_pretrained(SMOL)):
                part.save_pretrained(path)
            if file_format == "bin":
                torch.save(state, path / "pytorch_model.bin")
            else:
                model.save_pretrained(path, state_dict=dict(state), max_shard_size="500MB")
        tensor_bytes = [tensor.nbytes for tensor in state.values()]
        sizes[size] = {"layers": count, "bytes": sum(tensor_bytes), "largest": max(tensor_bytes)}
        model.name_or_path = str(folder / size / "before")
        adapted = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
        factors = {name: torch.randn(one.shape) * 0.02 for name, one in adapted.named_parameters() if "lora_" in name}
        adapted.save_pretrained(folder / size / "lora", state_dict=factors, save_embedding_layers=False)
    (folder / "sizes.json").write_text(json.dumps(sizes))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--layers", type=int, default=12, help="Of the smaller model")
    parser.add_argument("--hidden", type=int, default=576, help="A multiple of 9")
    parser.add_argument("--format", choices=["safetensors", "bin"], default="safetensors")
    options = parser.parse_args()
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    with fresh_home() as home:
        # A child's peak starts from its parent's memory, so the models are written by another process.
        arguments = f"Path({str(home)!r}), {options.layers}, {options.hidden}, {options.format!r}"
        run(f"from benchmarks.check_and_diff import Path, write_models; write_models({arguments})")
        sizes, modules = json.loads((home / "sizes.json").read_text()), home / "modules.json"
        print("| Command | Checkpoint | Imports | Peak beyond them | Over the largest tensor | Time after them |")
        print("|---|---|---|---|---|---|")
        for command, *operands in (("check", "after"), ("diff", "before", "after"), ("diff", "lora")):
            imports = None
            for size, model in sizes.items():
                line = [modules, command, "--json", *(home / size / name for name in operands)]
                used = run(RUN, *line)
                seconds = median(float(run(IMPORT + TIME, *line).errors.split()[-1]) for _ in range(3))
                imports = imports or run(IMPORT, modules)
                extra = used.peak_bytes - imports.peak_bytes
                cells = (
                    " ".join([command, *map(str.upper, operands)]),
                    f"{model['bytes'] / MB:,.0f} MB, {model['layers']} layers",
                    f"{imports.peak_bytes / MB:.0f} MB",
                    f"{extra / MB:.0f} MB",
                    f"{extra / model['largest']:.2f} × {model['largest'] / MB:.0f} MB",
                    f"{seconds:.1f} s",
                )
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
