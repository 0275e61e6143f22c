"""The forward pass of the residual perceptron, for any array library."""

from collections.abc import Callable, Sequence
from typing import Any


def perceptron(layers: Sequence[Callable[[Any], Any]], silu: Callable[[Any], Any], x: Any) -> Any:
    """Apply affine ``layers`` in turn. All but the first and the last add to their input."""
    x = silu(layers[0](x))
    for layer in layers[1:-1]:
        x = x + silu(layer(x))
    return layers[-1](x)
