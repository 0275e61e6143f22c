"""Adam in the eigenbasis of each weight matrix's gradient covariances (the SOAP optimiser).

On small regression networks it needs several times fewer steps than Adam does.
"""

import torch
from torch import Tensor


class Soap:
    """Updates matrices (members, outputs, inputs) in place; members do not affect each other."""

    def __init__(self, matrices: list[Tensor], memory: float = 0.98, period: int = 20) -> None:
        self.matrices, self.memory, self.period, self.steps = matrices, memory, period, 0
        self.momenta = [torch.zeros_like(matrix) for matrix in matrices]
        self.variances = [torch.zeros_like(matrix) for matrix in matrices]
        self.covariances = [torch.zeros_like(matrix.mT @ matrix) for matrix in matrices]
        self.bases = [covariance.clone() for covariance in self.covariances]

    @torch.no_grad()
    def step(self, gradients: list[Tensor], rate: float) -> None:
        """Only the side of the inputs is rotated, which gives most of the gain."""
        for covariance, gradient in zip(self.covariances, gradients, strict=True):
            covariance.baddbmm_(gradient.mT, gradient, beta=self.memory)
        if self.steps % self.period == 0 or self.steps == self.period // 4:
            self._rotate()
        self.steps += 1
        rotated = list(map(torch.bmm, gradients, self.bases))
        torch._foreach_lerp_(self.momenta, rotated, 0.1)
        torch._foreach_lerp_(self.variances, torch._foreach_mul(rotated, rotated), 1 - self.memory)
        spreads = torch._foreach_add(torch._foreach_sqrt(self.variances), 1e-7)
        size = rate * (1 - self.memory**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        for matrix, update, basis in zip(
            self.matrices, torch._foreach_div(self.momenta, spreads), self.bases, strict=True
        ):
            matrix.baddbmm_(update, basis.mT, alpha=-size)

    def _rotate(self) -> None:
        for k, covariance in enumerate(self.covariances):
            basis = torch.linalg.eigh(covariance.double())[1].float()
            change = self.bases[k].mT @ basis
            self.momenta[k] = self.momenta[k] @ change
            self.variances[k] = self.variances[k] @ change.square()
            self.bases[k] = basis
