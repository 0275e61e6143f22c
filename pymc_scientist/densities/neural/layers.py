"""Layers for an ensemble whose members all train in one pass.

Tensors have the shape (members or 1, ..., features). Most of a small network's step is
overhead, so several members cost little more than one.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pymc_scientist.densities.perceptron import perceptron


class EnsembleLinear(nn.Module):
    """One affine map for each member, with an optional mask (inputs, outputs)."""

    def __init__(
        self, members: int, inputs: int, outputs: int, gain: float = 1.0, mask: Tensor | None = None
    ) -> None:
        super().__init__()
        fan_in = torch.tensor(inputs) if mask is None else mask.sum(0)
        self.weight = nn.Parameter(
            gain * torch.randn(members, inputs, outputs) / fan_in.clamp(min=1).sqrt()
        )
        self.bias = nn.Parameter(gain * 0.3 * torch.randn(members, 1, outputs))
        self.mask: Tensor | None
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight if self.mask is None else self.weight * self.mask
        flat = x.flatten(1, -2).expand(len(weight), -1, -1)
        return torch.baddbmm(self.bias, flat, weight).unflatten(1, x.shape[1:-1])


class Perceptron(nn.Module):
    """Residual SiLU layers, whose output starts near zero.

    ``masks`` are those of the first, the hidden and the last layers.
    """

    def __init__(
        self,
        members: int,
        inputs: int,
        outputs: int,
        width: int,
        depth: int,
        masks: tuple[Tensor, Tensor, Tensor] | tuple[None, None, None] = (None, None, None),
    ) -> None:
        super().__init__()
        self.first = EnsembleLinear(members, inputs, width, mask=masks[0])
        self.hidden = nn.ModuleList(
            EnsembleLinear(members, width, width, mask=masks[1]) for _ in range(depth)
        )
        self.last = EnsembleLinear(members, width, outputs, gain=0.02, mask=masks[2])

    def forward(self, x: Tensor) -> Tensor:
        return perceptron([self.first, *self.hidden, self.last], nn.functional.silu, x)

    def arrays(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The first member's masked weights, and its biases, layer by layer."""
        layers: list[Any] = [self.first, *self.hidden, self.last]
        weights = [(layer.weight[0] * layer.mask).double().numpy() for layer in layers]
        return weights, [layer.bias[0, 0].double().numpy() for layer in layers]


def side_by_side(*parts: Tensor) -> Tensor:
    """Join along the last axis, broadcasting the others."""
    shape = [max(lengths) for lengths in zip(*(part.shape[:-1] for part in parts), strict=True)]
    return torch.cat([part.expand(*shape, -1) for part in parts], dim=-1)
