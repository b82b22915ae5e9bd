"""Fine-tunes LoRA adapters on a small Llama whose weights are frozen in NF4."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn
from torchao.quantization import to_nf4

import husk


class LoRA(nn.Module):
    def __init__(self, dense: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        weight = to_nf4(dense.weight.detach(), block_size=64, scaler_block_size=64)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.down = nn.Linear(dense.in_features, rank, bias=False)
        self.up = nn.Linear(rank, dense.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> Any:
        return nn.functional.linear(x, self.weight) + self.up(self.down(x))


def add_adapters(model: Any) -> None:
    model.requires_grad_(False)
    for name, layer in list(model.model.layers.named_modules()):
        if isinstance(layer, nn.Linear):
            model.model.layers.set_submodule(name, LoRA(layer))


def train(model: nn.Module, forward: Callable[..., Any], batches: torch.Tensor) -> torch.Tensor:
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=2e-3)
    losses = []
    for tokens in batches:
        loss = forward(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


if __name__ == "__main__":
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config).train()
    twin = copy.deepcopy(model)  # Only to compare with.
    for each in (model, twin):
        torch.manual_seed(1)
        add_adapters(each)

    # The task is to count upwards.
    batches = (torch.randint(0, 256, (50, 4, 1)) + torch.arange(32)) % 256
    losses = train(model, husk.jit(model), batches)
    difference = (losses / train(twin, twin, batches) - 1).abs().max()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; at most {difference:.4%} from eager's")
