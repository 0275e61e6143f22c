"""The training loop of the networks that model a whole vector.

Each member of an ensemble holds out its own rows. A running average of the weights is what is
validated and kept, as it removes most of the optimiser's noise. The step size is constant until
the held-out loss is flat, and then falls to zero over a quarter as many steps again. So an easy
fit takes a hundred steps, and a hard one as many as it is allowed. One that only learns its rows
by heart is stopped at once.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from pymc_scientist.densities.neural.networks import Batch, Network
from pymc_scientist.densities.optimisation import Adam, clip_gradients, update_average

_WARM_UP = 5  # steps
_SHORTEST_PERIOD = 20  # steps between checks
_ROWS_AT_ONCE = 4096
_OVERFIT = 0.5  # nats above the least held-out loss


@dataclass
class History:
    """Losses at each check, and those of each held-out row (members, rows) at the best weights."""

    held_out: np.ndarray
    linear: np.ndarray
    step: list[int] = field(default_factory=list)
    training: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)


@dataclass
class _Schedule:
    """The step size, as a share of its peak, which falls from step ``turn`` to step ``end``."""

    end: int
    turn: int
    patience: int  # steps, at the least
    tolerance: float  # a smaller gain in the held-out loss counts as none
    record: float = np.inf
    recorded_at: int = 0

    def share(self, step: int) -> float:
        return min(step / _WARM_UP, 1.0, (self.end + 1 - step) / (self.end + 1 - self.turn))

    def report(self, step: int, losses: list[float]) -> None:
        """Take in the held-out losses of all the checks so far."""
        is_rising = len(losses) > 2 and losses[-3] < losses[-2] < losses[-1]
        if min(losses) < self.record - self.tolerance:
            self.record, self.recorded_at = min(losses), step
        elif is_rising and losses[-1] > self.record + _OVERFIT:
            self.end = step
        elif step < self.turn and step - self.recorded_at >= max(self.patience, step / 5):
            self.turn, self.end = step, min(self.end, step + step // 4)


def train_network(
    network: Network,
    data: Batch,
    training: Tensor,
    validation: Tensor,
    *,
    steps: int,
    rate: float,
    device: str = "cpu",
    refresh: Callable[[], Batch] | None = None,
    advance: Callable[[float], None] = lambda steps: None,
) -> History:
    """Train in place, and leave the network at its best weights, on the CPU.

    Parameters
    ----------
    data : mapping of names to tensors (n, ...)
        An entry ``weight``, of mean one, weights the rows.
    training, validation : Tensor, shape (members, rows)
        The rows of each member.
    steps : int
        At most this many.
    rate : float
        The largest step size.
    refresh : callable, optional
        Gives new training rows after each check.
    """
    members, rows = training.shape
    batch_size = int(np.clip(2 ** round(np.log2(rows**0.5 * 3.5)), 32, 512))
    epoch = int(np.clip(rows // batch_size, _SHORTEST_PERIOD, 100))
    data = {name: values.to(device) for name, values in data.items()}
    held = [_rows(data, part) for part in validation.split(_ROWS_AT_ONCE // members, dim=1)]
    weight = data["weight"][validation].cpu() if "weight" in data else torch.ones(validation.shape)

    average = deepcopy(network.to(device)).eval().requires_grad_(False)
    live, averaged = list(network.train().parameters()), list(average.parameters())
    optimiser = Adam(live, decay=float(np.clip(100 / rows, 0.01, 0.2)))

    def evaluate(loss: Callable[[Batch], Tensor]) -> tuple[np.ndarray, float]:
        each = torch.cat([loss(batch) for batch in held], dim=1).cpu().nan_to_num(1e6, 1e6, 1e6)
        return each.numpy(), float((each * weight).sum() / weight.sum())

    (held_out, least), best = evaluate(average.loss), deepcopy(average.state_dict())
    history, untrained = History(held_out, evaluate(average.linear_loss)[0]), least
    patience = max(2 * epoch, round(1 / rate))
    schedule, step = _Schedule(steps, int(0.7 * steps), patience, 0.1 / rows**0.5), 0
    while step < schedule.end:
        period = min(max(epoch, min(step // 8, 100)), schedule.end - step)
        picks = training.gather(1, torch.randint(training.shape[1], (members, period * batch_size)))
        total, drawn = 0.0, _rows(data, picks)
        for start in range(0, period * batch_size, batch_size):
            step += 1
            batch = {name: values[:, start : start + batch_size] for name, values in drawn.items()}
            losses = network.loss(batch)
            loss = (losses * batch["weight"] if "weight" in batch else losses).mean()
            gradients = optimiser.gradients(loss)
            if clip_gradients(gradients, 1.0):
                optimiser.step(gradients, rate * schedule.share(step))
                update_average(averaged, live, step)
                total += loss.item()
        for ours, theirs in zip(average.buffers(), network.buffers(), strict=True):
            ours.copy_(theirs)
        if average.embedding is not None:  # the averaged weights have batch statistics of their own
            update_bn([drawn["raw"][0, :_ROWS_AT_ONCE]], average.embedding)

        held_out, now = evaluate(average.loss)
        if now < least:
            history.held_out, least, best = held_out, now, deepcopy(average.state_dict())
        history.step.append(step)
        history.training.append(total / period)
        history.validation.append(now)
        schedule.report(step, [untrained, *history.validation])
        advance(period)
        if refresh is not None:
            data = {name: values.to(device) for name, values in refresh().items()}
            training = torch.arange(len(data["residual"])).expand(members, -1)
    network.load_state_dict(best)
    network.cpu().eval().requires_grad_(False)
    return history


def _rows(data: Batch, indices: Tensor) -> Batch:
    return {name: values[indices] for name, values in data.items()}
