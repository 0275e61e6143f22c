"""What the elements of a table may depend on, and which of those forms are worth a try."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import stats

from pymc_scientist.densities.arrangement import Arrangement
from pymc_scientist.densities.elementwise import ElementwiseDensity, Split, Training
from pymc_scientist.densities.spectral import SpectralDensity
from pymc_scientist.numerics.scaling import is_count

type Factor = ElementwiseDensity | SpectralDensity


@dataclass(frozen=True)
class Form:
    """What an element may depend on, beside the parameters and its known covariates."""

    past: bool = False
    hidden_covariates: bool = False
    spectrum: bool = False  # whether the elements are an image's Fourier coefficients
    within_rows: bool = False  # whether the past is only that of its own row, as of one subject
    within_columns: bool = False

    def __str__(self) -> str:
        parts = [name.replace("_", " ") for name, is_used in vars(self).items() if is_used]
        return " and ".join(parts) or "independent"

    def fit(
        self,
        table: Arrangement,
        theta: np.ndarray,
        x: np.ndarray,
        split: Split,
        rng: np.random.Generator,
        training: Training,
        pilot: Any = None,
    ) -> Factor:
        if not self.hidden_covariates:
            training = replace(training, embedding_size=0)
        density = SpectralDensity if self.spectrum else ElementwiseDensity
        return density.fit(self.arranged(table), theta, x, split, rng, training, pilot)

    def arranged(self, table: Arrangement) -> Arrangement:
        """The table, as this form reads it."""
        if self.within_columns:
            table = table.transposed()
        if self.within_rows or self.within_columns:
            table = replace(table, grid=(), restarts=True)
        return replace(table, has_past=self.past, fades_in=True, reads_choices=True)


def forms_to_try(table: Arrangement, x: np.ndarray, places_differ: bool, final: bool) -> list[Form]:
    """Those worth a try, the simplest first.

    A rough fit keeps any hidden covariates, as the rounds would lose their aim without them.
    """
    if len(table.index) == 1:
        return [Form()]
    hidden = [False, True] if places_differ and final else [places_differ]
    forms = [Form(past, own) for own in hidden for past in (False, True)]
    forms += [
        replace(panel, hidden_covariates=own) for panel in panel_forms(table, x) for own in hidden
    ]
    if table.grid and table.modelled.all() and not is_count(x[:, table.index]).any():
        forms.append(Form(spectrum=True))
    return forms


def panel_forms(table: Arrangement, x: np.ndarray) -> list[Form]:
    """The form for separate series, as of several subjects, if the table may hold such."""
    if not table.grid:
        return [Form(past=True, within_rows=True)] if table.blocks > 1 else []
    values = x[-max(50, 2**18 // table.index.size) :, table.index.reshape(table.grid)]
    ranks = stats.rankdata(values, axis=0) * table.seen.reshape(table.grid)
    ranks -= ranks.mean(0)
    ranks -= ranks.mean((1, 2), keepdims=True)
    along, down = (abs(np.mean(r[..., 1:] * r[..., :-1])) for r in (ranks, ranks.mT))
    if 0.5 * along <= down <= 2 * along:
        return []
    return [Form(past=True, within_rows=along > down, within_columns=down > along)]
