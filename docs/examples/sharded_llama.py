"""A quantized Llama whose blocks are sharded over the ranks. Start it with torchrun."""

import copy

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import husk

#: The dimension of each weight that is split. Splitting the inputs leaves a sum to be made.
SPLITS = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "gate_proj": 0, "up_proj": 0}
SPLITS |= {"o_proj": 1, "down_proj": 1}


def shard(model: nn.Module, group: dist.ProcessGroup) -> None:
    for name, layer in model.named_modules():
        if (dim := SPLITS.get(name.rpartition(".")[2])) is not None:
            share = layer.weight.chunk(group.size(), dim)[group.rank()]
            layer.weight = nn.Parameter(share.clone())
            if dim == 1:
                layer.register_forward_hook(lambda _, __, part: all_reduce(part, "sum", group))


def count_codes(model: nn.Module) -> int:
    return sum(p.qdata.nbytes for p in model.model.layers.parameters() if p.dim() == 2)


dist.init_process_group("gloo")
torch.set_grad_enabled(False)
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
)
model = transformers.LlamaForCausalLM(config).eval()
whole = copy.deepcopy(model)  # Only to compare with.
shard(model, dist.group.WORLD)
for each in (model, whole):
    quantize_(each, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))

prompt = torch.tensor([[5, 80, 13]])
report = husk.explain(model, prompt)
model.forward = husk.jit(model.forward)
tokens, expected = (each.generate(prompt, max_new_tokens=6) for each in (model, whole))
share = count_codes(model) / count_codes(whole)
print(f"{report.summary()}; share: {share}; same tokens: {tokens.equal(expected)}\n", end="")
dist.destroy_process_group()
