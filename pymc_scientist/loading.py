"""Reading back what `save` wrote."""

import os
from collections.abc import Callable
from typing import Any

import pymc as pm

from pymc_scientist.base.archive import read_archive
from pymc_scientist.base.validation import check_keywords
from pymc_scientist.estimators.estimator import Estimator


def load(
    path: str | os.PathLike[str],
    *,
    model: pm.Model | None = None,
    summary: Callable[..., Any] | None = None,
    **modules: Any,
) -> Any:
    """Load a saved estimator or learned prior. No code in the file is ever run.

    Parameters
    ----------
    path : str or Path
    model : pm.Model, optional
        For an estimator, the model that it was trained for; by default the one in context.
        Any other is refused. If a black box's source has changed, it is run once to compare.
    summary : callable, optional
        The summary that it was trained with, if it is to answer for new data.
    **modules
        ``estimator`` or ``embedding``, if those were your own torch modules.

    Returns
    -------
    Estimator or LearnedPrior
    """
    check_keywords("load", modules, extra=("estimator", "embedding"))
    content = read_archive(path)
    if isinstance(content, Estimator):
        content.restore(pm.modelcontext(model), summary)
        content.restore_network(**modules)
    elif type(content).__name__ == "StudyState":
        raise ValueError(f"{path} holds a study. Resume it with `pms.Study.load`.")
    return content
