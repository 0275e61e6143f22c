"""The one training loop.

Each member of an ensemble holds out its own rows. A running average of the weights is what is
validated and kept: it removes most of the optimiser's noise without a fixed schedule. When the
held-out loss stalls the step size falls, and at the third stall training stops.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pymc_scientist.densities.neural.networks import Batch, Network

_LEARNING_RATE = 4e-3
_STALLS = 3
_PATIENCE = 4  # checks
_ROWS_AT_ONCE = 4096


@dataclass
class History:
    """Losses at each check, and those of each held-out row (members, rows) at the best weights."""

    held_out: np.ndarray
    linear: np.ndarray
    step: list[int] = field(default_factory=list)
    training: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)


def train_network(
    network: Network,
    data: Batch,
    training: Tensor,
    validation: Tensor,
    *,
    steps: int,
    device: str = "cpu",
    refresh: Callable[[], Batch] | None = None,
    advance: Callable[[float], None] = lambda steps: None,
) -> History:
    """Train in place, and leave each member at its best weights, on the CPU.

    Parameters
    ----------
    data : mapping of names to tensors (n, ...)
        An entry ``weight``, of mean one, weights the rows.
    training, validation : Tensor, shape (members, rows)
        The rows of each member.
    steps : int
        At most this many.
    refresh : callable, optional
        Gives new training rows after each check.
    """
    members, rows = training.shape
    batch_size = int(np.clip(2 ** round(np.log2(rows**0.5 * 2.5)), 32, 512))
    period = int(np.clip(rows // batch_size, 25, 100))
    data = {name: values.to(device) for name, values in data.items()}
    held = [_rows(data, part) for part in validation.split(_ROWS_AT_ONCE // members, dim=1)]
    weight = data["weight"][validation].cpu() if "weight" in data else torch.ones(validation.shape)

    average, best = (deepcopy(network.to(device)).eval().requires_grad_(False) for _ in range(2))
    live, averaged = list(network.train().parameters()), list(average.parameters())
    optimiser = torch.optim.AdamW(live, _LEARNING_RATE, (0.9, 0.99), weight_decay=0.01, fused=True)
    update_average = torch.optim.swa_utils.get_ema_multi_avg_fn(1 - 1.5 / period)

    def evaluate(loss: Callable[[Batch], Tensor]) -> Tensor:
        return torch.cat([loss(batch) for batch in held], dim=1).cpu().nan_to_num(1e6, 1e6, 1e6)

    held_out = evaluate(average.loss)
    history = History(held_out.numpy(), evaluate(average.linear_loss).numpy())
    record, waited, stalls = np.inf, 0, 0
    for step in range(period, steps + period, period):
        picks = training.gather(1, torch.randint(training.shape[1], (members, period * batch_size)))
        total, drawn = 0.0, _rows(data, picks)
        for start in range(0, period * batch_size, batch_size):
            batch = {name: values[:, start : start + batch_size] for name, values in drawn.items()}
            loss = (network.loss(batch) * batch.get("weight", 1)).mean()
            optimiser.zero_grad()
            loss.backward()
            if torch.nn.utils.clip_grad_norm_(live, 1.0, foreach=True).isfinite():
                optimiser.step()
                update_average(averaged, live, step)
                total += loss.item()
        for ours, theirs in zip(average.buffers(), network.buffers(), strict=True):
            ours.copy_(theirs)

        losses = evaluate(average.loss)
        better = ((losses - held_out) * weight).sum(1) < 0
        held_out[better] = losses[better]
        _keep(best, average, better.to(device))
        history.step.append(step)
        history.training.append(total / period)
        history.validation.append(float((losses * weight).sum() / weight.sum()))
        advance(period)

        score = float((held_out * weight).sum() / weight.sum())
        record, waited = (score, 0) if score < record - 0.1 / rows**0.5 else (record, waited + 1)
        # The step size also falls as the bound on steps comes near.
        if waited == _PATIENCE or step >= steps * (0.7, 0.9, 1)[stalls]:
            if (stalls := stalls + 1) == _STALLS:
                break
            optimiser.param_groups[0]["lr"] *= 0.3
            waited = 0
        if refresh is not None:
            data = {name: values.to(device) for name, values in refresh().items()}
            training = torch.arange(len(data["residual"])).expand(members, -1)
    network.load_state_dict(best.state_dict())
    network.cpu().eval().requires_grad_(False)
    return history


def _rows(data: Batch, indices: Tensor) -> Batch:
    return {name: values[indices] for name, values in data.items()}


def _keep(best: Network, current: Network, members: Tensor) -> None:
    for kept, new in zip(best.state_dict().values(), current.state_dict().values(), strict=True):
        if members.all():
            kept.copy_(new)
        elif members.any():
            kept[members] = new[members]
