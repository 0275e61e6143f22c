"""Networks that learn summaries: each maps data sets (n, rows, ...) to (n, features)."""

import torch
from torch import Tensor, nn


def _head(inputs: int, width: int, features: int, standardised: bool) -> nn.Module:
    """A mean over many rows varies little between data sets, and is learned faster if rescaled."""
    layers = [nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, features)]
    scaling = [nn.BatchNorm1d(inputs, affine=False)] if standardised else []
    return nn.Sequential(*scaling, *layers)


class SetEmbedding(nn.Module):
    """The same for any order of the rows: a network on each row, then their mean."""

    def __init__(self, columns: int, width: int, features: int, standardised: bool) -> None:
        super().__init__()
        self.rows = nn.Sequential(
            nn.Linear(columns, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.head = _head(width, width, features, standardised)

    def forward(self, data: Tensor) -> Tensor:
        return self.head(self.rows(data.reshape(*data.shape[:2], -1)).mean(1))


class SeriesEmbedding(nn.Module):
    """Strided convolutions along the rows, averaged over time at each resolution."""

    def __init__(self, columns: int, width: int, features: int, standardised: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv1d(channels, width // 2, 5, stride=stride, padding=2)
            for channels, stride in ((columns + 1, 1), (width // 2, 2), (width // 2, 3))
        )
        self.head = _head(3 * width // 2, width, features, standardised)

    def forward(self, data: Tensor) -> Tensor:
        x = data.reshape(*data.shape[:2], -1).mT
        time = torch.linspace(-1, 1, x.shape[2], device=x.device).expand(len(x), 1, -1)
        x, pooled = torch.cat([x, time], dim=1), []
        for layer in self.layers:
            x = nn.functional.silu(layer(x))
            pooled.append(x.mean(2))
        return self.head(torch.cat(pooled, dim=1))


EMBEDDINGS = {"set": SetEmbedding, "series": SeriesEmbedding}
