"""Fine-tunes LoRA adapters on a GGUF file with peft, beside a twin whose weights are floats.

Usage: python lora_gguf.py MODEL.gguf
"""

import copy
import sys
import tempfile
from typing import Any

import peft
import torch
import transformers

import husk


def add_adapters(model: Any) -> Any:
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, settings)


def train(model: Any, rows: torch.Tensor) -> torch.Tensor:
    """Gives the loss of each step."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, learning_rate=2e-3, num_train_epochs=1, logging_steps=1, disable_tqdm=True
        )
        examples = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.train()
    return torch.tensor([step["loss"] for step in trainer.state.log_history[:-1]])


if __name__ == "__main__":
    model = husk.from_pretrained(sys.argv[1])
    twin = copy.deepcopy(model)  # Only to compare with.
    for module in twin.modules():
        if isinstance(getattr(module, "weight", None), husk.formats.PackedTensor):
            module.weight = torch.nn.Parameter(module.weight.dequantize())

    # The task is to count upwards.
    rows = torch.arange(160)[:, None] % 64 + torch.arange(16)
    losses = train(husk.jit(add_adapters(model)), rows)
    difference = (losses / train(add_adapters(twin), rows) - 1).abs().max()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; at most {difference:.4%} from the twin's")
