"""Where the weights of a file that is being written come from."""

import torch

from husk._files.variants import Variant

#: By the index of each `husk.pack`.
Copies = dict[int, torch.Tensor]


class Supply:
    """From a model that is in memory."""

    def pack(self, variants: list[Variant]) -> list[Copies]:
        """Copies with the same bytes are one tensor."""
        return [v.builds.pack(v.list_arguments(), v.builds.list_sites()) for v in variants]

    def complete(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What to write for the tensors that the traces and `pack` have given."""
        return tensors
