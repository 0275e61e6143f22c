"""Errors and warnings that callers may want to catch."""

import os
import warnings


class UnsupportedModel(ValueError):
    """This method cannot give the right answer for this model."""


class SimulatorError(RuntimeError):
    """The simulator raised an exception, or the machinery under it failed repeatedly."""


class StoreError(ValueError):
    """A store belongs to another model, is in use, or cannot be read or written."""


class PendingSimulations(RuntimeError):
    """With ``executor="external"``: the store now lists runs to be simulated elsewhere."""


class MisspecificationWarning(UserWarning):
    """The observed data do not look like anything that the hypothesis produces."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the user's own line."""
    warnings.warn(message, category, 2, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))
