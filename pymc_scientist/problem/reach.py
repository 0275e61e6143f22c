"""Refusing what a table of runs cannot answer for, when no new runs are allowed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pymc_scientist.base.layout import Layout
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.numerics.typicality import FEWEST_ROWS, Typicality, rows_wanted
from pymc_scientist.simulation.engine import Runs

_MOST_OUTSIDE = 0.05  # of the posterior; beyond the table a learned likelihood is a guess
_ADVICE = "Allow new runs with `simulations`, or bring a table that covers more of the prior."


def require_data_in_reach(table: Runs, observed: np.ndarray) -> None:
    """Refuse data (summaries,) that lie beyond all the table's runs."""
    summaries, wanted = table.summaries[table.ok], rows_wanted(len(observed))
    yardstick = Typicality.of(summaries[:wanted])
    if yardstick is None:
        raise UnsupportedModel(
            f"The table has {len(summaries)} successful runs, and at least {FEWEST_ROWS} are "
            "needed. Allow new runs with `simulations`."
        )
    if len(summaries) > wanted and _is_beyond(yardstick, observed):
        # A long table reaches farther than a sample of it, so its nearest runs decide.
        gaps = np.linalg.norm(yardstick.scaler(summaries) - yardstick.scaler(observed), axis=1)
        yardstick = Typicality.of(summaries[np.sort(np.argpartition(gaps, wanted)[:wanted])])
    require_typical(yardstick, observed)


def require_typical(yardstick: Typicality | None, observed: np.ndarray) -> None:
    """Refuse data (summaries,) that lie beyond all the runs behind a yardstick."""
    if yardstick is not None and _is_beyond(yardstick, observed):
        raise UnsupportedModel(
            f"The observed data are outside the table's reach: no run looks like them. {_ADVICE}"
        )


def _is_beyond(yardstick: Typicality, observed: np.ndarray) -> bool:
    verdict = yardstick.judge(observed[None])
    return bool(verdict.flagged[0] and verdict.p_value[0] * len(yardstick.distances) < 1)


def reach_of(table: Runs) -> np.ndarray:
    """The lowest and highest value (2, parameters) for which a table's runs can speak."""
    if table.proposal == "prior":
        return np.tile([[-np.inf], [np.inf]], table.theta.shape[1])
    return np.array([table.theta.min(0), table.theta.max(0)])


def require_posterior_in_reach(
    reach: np.ndarray, layout: Layout, posterior: Mapping[Any, Any]
) -> None:
    """Refuse draws (chains, draws, ...), by name, that go well beyond the table's parameters."""
    for slot in layout.slots:
        if slot.name not in posterior:
            continue
        draws = np.reshape(np.asarray(posterior[slot.name]), (-1, slot.size))
        low, high = reach[:, layout.columns[slot.name]]
        share = ((draws < low) | (draws > high)).mean(0).max()
        if share > _MOST_OUTSIDE:
            raise UnsupportedModel(
                f"The posterior is outside the table's reach: {share:.0%} of it lies at values "
                f"of {slot.name!r} beyond all of the table's. {_ADVICE}"
            )
