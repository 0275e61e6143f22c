"""Learners from outside the package: given as an argument, or named by an entry point."""

from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any

from pymc_scientist.errors import warn
from pymc_scientist.learning.protocols import Learner

ENTRY_POINT_GROUP = "pymc_scientist.learners"


def installed_learners() -> list[Learner]:
    """One learner from each entry point, which names a class or function that needs no argument.

    Importing them also registers what they store. A broken one is skipped with a warning.
    """
    learners = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP)):
        try:
            learners.append(entry.load()())
        except Exception as error:
            warn(f"The learner {entry.name!r} ({entry.value}) is broken: {error!r}")
    return learners


def with_outside_learners(built_in: list[Learner], given: Sequence[Any]) -> list[Learner]:
    """All of them in order. One that is given replaces an installed one of the same name."""
    for learner in given:
        if isinstance(learner, type) or not all(
            hasattr(learner, part) for part in ("name", "applies", "is_fallback", "is_quick", "fit")
        ):
            raise TypeError(f"`learners` must hold instances of pms.Learner, not {learner!r}.")
    own = [learner.name for learner in given]
    installed = [learner for learner in installed_learners() if learner.name not in own]
    learners = [*built_in, *installed, *given]
    names = [learner.name for learner in learners]
    if len(set(names)) < len(names):
        raise ValueError(f"Each learner needs a name of its own, but these are {names}.")
    return learners
