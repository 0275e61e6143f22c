"""Building, training and running the network of a `ConditionalDensity`, on NumPy arrays."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from pymc_scientist.densities.neural.embeddings import EMBEDDINGS
from pymc_scientist.densities.neural.networks import (
    ENSEMBLES,
    Batch,
    DistributionNetwork,
    Network,
    spline_flow,
    users_network,
)
from pymc_scientist.densities.neural.training import History, train_network
from pymc_scientist.numerics.torch_settings import isolated_torch

Arrays = Mapping[str, np.ndarray]


def check_device(device: Any) -> None:
    """Refuse a device that torch cannot use here."""
    try:
        # A step of training, as a device may hold tensors and still lack what that needs.
        weights = torch.ones(1, 2, 2, device=device, requires_grad=True)
        torch.special.log_ndtr(weights).sum().backward()
        torch.optim.AdamW([weights], fused=True).step()
        torch.linalg.eigh(weights.detach().double())[0].cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"The device {device!r} cannot be used: {error}") from error


def build(config: Mapping[str, Any], modules: Mapping[str, Any], seed: int = 0) -> Network:
    """An untrained network. ``modules`` holds the user's ``estimator`` or ``embedding``."""
    for part in ("estimator", "embedding"):
        if config[part] == "own" and modules.get(part) is None:
            raise ValueError(f"A file cannot hold your own module: pass `{part}=` to `pms.load`.")
    features, context, embedding = config["features"], config["context"], None
    with isolated_torch(seed):
        if config["embedding"] == "own":
            embedding = deepcopy(modules["embedding"]).cpu().float()
        elif config["embedding"]:
            columns = int(np.prod(config["raw_shape"][1:]))
            embedding = EMBEDDINGS[config["embedding"]](columns, **config["embedding_shape"])
        if embedding is not None:
            context += embedding(torch.zeros(2, *config["raw_shape"]))[0].numel()
        if config["estimator"] == "own":
            network = users_network(modules["estimator"], features, context)
        elif config["estimator"] == "flow":
            network = DistributionNetwork(spline_flow(features, context, **config["flow"]))
        else:
            network = ENSEMBLES[config["estimator"]](config, context)
    network.embedding = embedding
    return network


def restore(config: Mapping[str, Any], modules: Mapping[str, Any], weights: Arrays) -> Network:
    """A trained network, from its saved weights."""
    network = build(config, modules)
    network.load_state_dict({name: torch.as_tensor(values) for name, values in weights.items()})
    return network.eval().requires_grad_(False)


def _tensors(arrays: Arrays) -> Batch:
    return {name: torch.from_numpy(np.array(values, np.float32)) for name, values in arrays.items()}


def fit(
    network: Network,
    data: Arrays,
    split: tuple[np.ndarray, np.ndarray],
    seed: int,
    refresh: Callable[[], Arrays] | None,
    **options: Any,
) -> tuple[History, dict[str, np.ndarray]]:
    """Train on the rows of ``split``; returns the history and the weights."""
    fresh = None if refresh is None else lambda: _tensors(refresh())
    training, validation = map(torch.as_tensor, split)
    with isolated_torch(seed):
        history = train_network(
            network, _tensors(data), training, validation, refresh=fresh, **options
        )
    return history, {name: values.numpy() for name, values in network.state_dict().items()}


def log_prob(network: Network | None, data: Arrays) -> np.ndarray:
    """Each member's log density (members, n, t), or the linear fit's, of arrays (n, t, ...)."""
    batch = {name: values[None] for name, values in _tensors(data).items()}
    with isolated_torch(), torch.no_grad():
        members = -Network().linear_loss(batch) if network is None else network.log_prob(batch)
    return members.double().numpy()


def sample(network: Network, data: Arrays, count: int, seed: int) -> np.ndarray:
    """Residuals (n, count, features), for contexts (n, 1, features)."""
    batch = {name: values[None] for name, values in _tensors(data).items()}
    with isolated_torch(seed), torch.no_grad():
        return network.sample(batch, count).double().numpy()
