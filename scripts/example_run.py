"""Makes the files of the worked example in docs/worked-example.md. It takes about five minutes on two CPU cores.

It fine-tunes SmolLM2-135M on a few pages of Python's own documentation, once in full and once as a LoRA, and then
breaks one of the checkpoints. Run it as: python -m scripts.example_run FOLDER
"""

import json
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # Training runs on the CPU, so leave any TPU alone.

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

BASE = "HuggingFaceTB/SmolLM2-135M"
PAGE_CHARACTERS = 500
TRAINING_PAGES, HELD_OUT_PAGES = 20, 12


def pages() -> list[str]:
    """Return the start of each topic that is long enough, once."""
    starts = (topics[name][:PAGE_CHARACTERS] for name in sorted(topics))
    return list(dict.fromkeys(start for start in starts if len(start) == PAGE_CHARACTERS))


def train(model: Any, texts: list[str], folder: Path, **options: Any) -> None:
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    examples = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
    arguments = TrainingArguments(
        str(folder), per_device_train_batch_size=1, use_cpu=True, save_only_model=True, report_to="none", **options
    )
    trainer = Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer, data_collator=_as_batch)
    trainer.train()
    if arguments.save_strategy == "no":
        trainer.save_model()


def plant_a_nan(checkpoint: Path) -> None:
    tensors = load_file(checkpoint / "model.safetensors")
    tensors["model.layers.17.mlp.down_proj.weight"][3, 5] = torch.nan
    save_file(tensors, checkpoint / "model.safetensors", metadata={"format": "pt"})


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    training, held_out = pages()[::2][:TRAINING_PAGES], pages()[1::2][:HELD_OUT_PAGES]
    (folder / "held-out.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in held_out))

    set_seed(0)
    full = {"max_steps": 75, "save_steps": 15, "learning_rate": 1e-4, "lr_scheduler_type": "constant"}
    train(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), training, folder / "run", **full)
    plant_a_nan(folder / "run/checkpoint-45")

    lora = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), lora)
    train(adapted, training, folder / "lora", max_steps=40, save_strategy="no", learning_rate=2e-3)


def _as_batch(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor([example[name] for example in examples]) for name in examples[0]}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
