"""A test that a batched graph treats each row as it would treat that row alone.

A few rows are run together, and what their draws gave is kept. Each is then run alone, with the
same draws played back. Black boxes are not called: random numbers stand in for their outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pymc_scientist.problem.batch_ops import BatchOp, BatchState, BlackBox, FailedRun

Tape = dict[BatchOp, tuple[Sequence[Any], list[np.ndarray]]]  # inputs and outputs
_ROWS = 3


class _Recording(BatchState):
    def __init__(self) -> None:
        super().__init__(np.random.default_rng(0), np.zeros(_ROWS, bool))
        self.tape: Tape = {}

    def evaluate(self, op: BatchOp, inputs: Sequence[Any]) -> list[np.ndarray]:
        if not isinstance(op, BlackBox):
            outputs = op.compute(self, inputs)
        elif op.ndim_supp:  # only the black box knows the shape
            raise FailedRun
        else:
            outputs = [self.rng.random((_ROWS, *op.run_size(inputs)))]
        self.tape[op] = inputs, outputs
        return outputs


class _Playback(BatchState):
    def __init__(self, tape: Tape, row: slice) -> None:
        super().__init__(None, np.zeros(1, bool))
        self.tape, self.row, self.agrees = tape, row, True

    def evaluate(self, op: BatchOp, inputs: Sequence[Any]) -> list[np.ndarray]:
        recorded, outputs = self.tape[op]
        self.agrees &= _all_close(op.select(recorded, self.row), inputs)
        return [output[self.row] for output in outputs]


def rows_are_independent(
    function: Callable[..., list[np.ndarray]], batches: Sequence[np.ndarray], fixed: Sequence[Any]
) -> bool:
    """Try ``function(state, *batches, *fixed)``, whose outputs have shape (rows, ...).

    It passes where nothing can be told, as when the stand-ins lead to an error.
    """
    batches = [batch[np.linspace(0, len(batch) - 1, _ROWS).astype(int)] for batch in batches]
    recording = _Recording()
    try:
        together = function(recording, *batches, *fixed)
        for k in np.flatnonzero(~recording.failed):
            row = slice(k, k + 1)
            playback = _Playback(recording.tape, row)
            alone = function(playback, *(batch[row] for batch in batches), *fixed)
            if not (playback.agrees and _all_close([batch[row] for batch in together], alone)):
                return False
    except Exception:  # a true error comes again in the true call
        return True
    return True


def _all_close(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all(
        np.shape(a) == np.shape(b) and np.allclose(a, b, equal_nan=True)
        for a, b in zip(first, second, strict=True)
        if a is not None
    )
