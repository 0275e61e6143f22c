"""Training `TrialNetwork`s by penalised maximum likelihood, all members in one pass.

The error of a likelihood adds up over the observed trials, so its noise matters more than in any
other fit. The weights therefore have a prior that switches off each input where the runs show no
use for it: a parameter that only shifts the output is left with one linear weight. The result is
the average of the weights over the last steps.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pymc_scientist.densities.backends import torch_backend
from pymc_scientist.densities.element_network import Weights
from pymc_scientist.densities.optimisation import clip_gradients
from pymc_scientist.densities.soap import Soap
from pymc_scientist.densities.trial_network import TrialNetwork
from pymc_scientist.numerics.torch_settings import isolated_torch

_BATCH = 1024
_LONGEST_GRADIENT = 10.0
_RATE = 0.01
_PRECISIONS = {"first": 1.0, "second": 1.0, "head": 3.0, "linear": 0.3}
_CHECKS = 10


@dataclass
class TrialExamples:
    """One column of n trials."""

    inputs: np.ndarray  # (n, inputs), without the embedding
    place: np.ndarray  # (n,), the row of the embedding that each reads
    encoded: np.ndarray  # (n, rows)


def train_trials(
    network: TrialNetwork,
    examples: TrialExamples,
    embedding: np.ndarray,
    unread: np.ndarray,
    subsets: list[np.ndarray],
    steps: int,
    seed: int,
    device: str,
) -> tuple[dict[str, np.ndarray], list[float]]:
    """Fit a member to each subset of the examples, from a starting embedding (places, e).

    The weights of the ``unread`` inputs start at zero, so grow only where the runs need them.
    Returns the weights, with a leading axis of members, and the first one's training losses.
    """
    with isolated_torch(seed):

        def tensor(array: np.ndarray) -> Tensor:
            wide = np.broadcast_to(array, (len(subsets), *array.shape))
            return torch.tensor(wide, dtype=torch.float32, device=device)

        table = np.hstack([examples.inputs, examples.encoded])
        values = torch.tensor(table, dtype=torch.float32, device=device)
        place, split = torch.tensor(examples.place, device=device), examples.inputs.shape[1]
        constants = {name: tensor(array) for name, array in network.constants.items()}
        weights = _initial(network, len(subsets), unread, device)
        embedded = tensor(embedding).requires_grad_()
        trained = [*weights.values(), embedded]
        average = [w.detach().clone() for w in trained]
        sizes = torch.tensor([len(rows) for rows in subsets], device=device)[:, None, None]
        optimiser, for_embedding = Soap(list(weights.values())), torch.optim.Adam([embedded])
        batches = _batches(subsets, steps, np.random.default_rng(seed))
        losses, decays = [], [torch.zeros_like(w) for w in average[:-1]]
        for step, rows in enumerate(torch.as_tensor(batches, device=device), 1):
            inputs, encoded = values[rows].mT.contiguous().tensor_split([split], dim=1)
            if embedding.size:
                own = embedded.gather(1, place[rows][..., None].expand(-1, -1, embedded.shape[2]))
                inputs = torch.cat([inputs, own.mT], dim=1)
            loss = -network.log_prob(torch_backend(), weights | constants, inputs, encoded)
            gradients = torch.autograd.grad(
                loss.mean((1, 2)).sum(), trained, materialize_grads=True
            )
            if not clip_gradients(gradients, _LONGEST_GRADIENT * len(subsets) ** 0.5):
                continue
            losses.append(loss[0].mean().item())
            rate = _RATE * min(step / 20, 1.0, 1.5 * (1.02 - step / steps))
            with torch.no_grad():
                if step % 10 == 1:
                    kept = dict(zip(weights, average, strict=False))
                    adapts = step > steps / 4
                    decays = [_precisions(k, w, adapts) / sizes for k, w in kept.items()]
                torch._foreach_addcmul_(gradients[:-1], trained[:-1], decays)
                optimiser.step(list(gradients[:-1]), rate)
                if embedding.size:
                    embedded.grad, for_embedding.param_groups[0]["lr"] = gradients[-1], rate
                    for_embedding.step()
                torch._foreach_lerp_(average, trained, min(1.0, 12 / step))
    arrays = [w.cpu().numpy().astype(float) for w in average]
    curve = [float(np.mean(part)) for part in np.array_split(losses, min(_CHECKS, len(losses)))]
    return dict(zip([*weights, "embedding"], arrays, strict=True)), curve


def _batches(subsets: list[np.ndarray], steps: int, rng: np.random.Generator) -> np.ndarray:
    """Rows (steps, members, batch). Whole passes over the examples leave the least noise."""
    size = int(np.clip(len(subsets[0]) // 32, 256, _BATCH))
    orders = [
        np.concatenate([rng.permutation(rows) for _ in range(1 + steps * size // len(rows))])
        for rows in subsets
    ]
    return np.stack([order[: steps * size].reshape(steps, size) for order in orders], axis=1)


def _initial(network: TrialNetwork, members: int, unread: np.ndarray, device: str) -> Weights:
    """Small outputs, so that training starts near the baseline; biases set components apart."""
    gains = {"first": 1.0, "second": 1.0, "head": 0.05, "linear": 0.0}
    weights = {
        name: gains[name] * torch.randn(members, outputs, inputs + 1) / (inputs + 1) ** 0.5
        for name, (outputs, inputs) in network.shapes().items()
    }
    weights["first"][..., unread] = 0
    weights["linear"][..., -1].normal_(0, 0.2)
    return {name: w.to(device).requires_grad_() for name, w in weights.items()}


def _precisions(name: str, weights: Tensor, adapts: bool) -> Tensor:
    """Of each weight's prior. Those that read the inputs adapt to their own size."""
    precisions = torch.full_like(weights, _PRECISIONS[name])
    if adapts and name == "first":
        precisions = 1 / (weights.square().mean(1, keepdim=True).expand_as(weights) + 3e-5)
    elif adapts and name == "linear":
        precisions = 1 / (weights.square() + 3e-5)
    precisions[..., -1] = 0.2  # biases are nearly free
    return precisions
