"""Adam in the eigenbases of each weight matrix's gradient covariances (the SOAP optimiser).

It follows narrow valleys of the loss, in which the effect of the parameters on one element lies.
"""

import torch
from torch import Tensor

_MOMENTUM = 0.9


class Soap:
    """Updates matrices (members, outputs, inputs) in place; members do not affect each other."""

    def __init__(self, matrices: list[Tensor], memory: float = 0.98, period: int = 25) -> None:
        self.matrices, self.memory, self.period, self.steps = matrices, memory, period, 0
        self.momenta = [torch.zeros_like(matrix) for matrix in matrices]
        self.variances = [torch.zeros_like(matrix) for matrix in matrices]
        # For each matrix, on the side of its outputs and on that of its inputs.
        self.covariances = [[(0 * m @ m.mT).detach(), (0 * m.mT @ m).detach()] for m in matrices]
        self.bases = [[side.clone() for side in sides] for sides in self.covariances]

    @torch.no_grad()
    def step(self, gradients: list[Tensor], rate: float) -> None:
        """Take one step against the gradients."""
        for (left, right), gradient in zip(self.covariances, gradients, strict=True):
            left.baddbmm_(gradient, gradient.mT, beta=self.memory)
            right.baddbmm_(gradient.mT, gradient, beta=self.memory)
        if self.steps % self.period == 0 or self.steps == self.period // 5:
            self._rotate()
        self.steps += 1
        pairs = zip(self.bases, gradients, strict=True)
        rotated = [left.mT.bmm(gradient).bmm(right) for (left, right), gradient in pairs]
        torch._foreach_lerp_(self.momenta, rotated, 1 - _MOMENTUM)
        torch._foreach_lerp_(self.variances, torch._foreach_mul(rotated, rotated), 1 - self.memory)
        spreads = torch._foreach_add(torch._foreach_sqrt(self.variances), 1e-7)
        updates = torch._foreach_div(self.momenta, spreads)
        size = rate * (1 - self.memory**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps)
        for matrix, update, (left, right) in zip(self.matrices, updates, self.bases, strict=True):
            matrix.baddbmm_(left.bmm(update), right.mT, alpha=-size)

    def _rotate(self) -> None:
        """Find the bases anew, and carry the moments over to them."""
        for k, sides in enumerate(self.covariances):
            bases = [torch.linalg.eigh(side.double())[1].float() for side in sides]
            left, right = (old.mT @ new for old, new in zip(self.bases[k], bases, strict=True))
            self.momenta[k] = left.mT @ self.momenta[k] @ right
            self.variances[k] = left.mT.square() @ self.variances[k] @ right.square()
            self.bases[k] = bases
