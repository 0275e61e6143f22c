"""Finding the designs that are best together.

A batch is filled one slot at a time, each with the design that adds most to those before it. A
small batch then has each slot chosen again, given all the others. Within a slot, a few particles
screen many candidates and breed better ones; more particles then judge the finalists, and polish
the winner one dial at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pymc_scientist.base.progress import progress_bar
from pymc_scientist.base.validation import number_between, one_of, whole_number
from pymc_scientist.diagnostics.prediction import Belief
from pymc_scientist.problem.experiment import Design
from pymc_scientist.science.scenarios import Scenarios
from pymc_scientist.science.space import Candidates, distinct

TARGETS = ("joint", "parameters", "model", "disagreement", "variance")
LIKELIHOODS = ("auto", "gaussian", "mixture", "flow")
MOST_DESIGNS = 384
_MOST_PARTICLES = 8000
_SCREENING_PARTICLES = 192
_FINALISTS = 8
_REVISED = 8  # the largest batch whose slots are chosen twice

Cost = Callable[[Design], Any]


@dataclass
class Goal:
    """What designs are chosen for, and how carefully; `suggest_designs` describes each field."""

    target: str = "joint"
    cost: Cost | None = None
    var_names: Sequence[str] | None = None
    at: Design | None = None
    particles: int = 800
    likelihood: str = "auto"

    def __post_init__(self) -> None:
        one_of("target", self.target, TARGETS)
        one_of("likelihood", self.likelihood, LIKELIHOODS)
        if (self.target == "variance") != (self.at is not None):
            raise ValueError("`at` goes with `target='variance'`, and that needs it.")
        if self.cost is not None and not callable(self.cost):
            raise TypeError(f"`cost` must be a function of a design, not {self.cost!r}.")
        self.particles = whole_number("particles", self.particles, 100)

    @property
    def is_gaussian(self) -> bool:
        return self.likelihood == "gaussian"

    def batch_size(self, n: Any) -> int:
        """Refuse a search that cannot be made."""
        if (n := whole_number("n", n)) > MOST_DESIGNS or self.particles > _MOST_PARTICLES:
            raise ValueError(
                f"A search takes up to {MOST_DESIGNS} designs and {_MOST_PARTICLES} particles."
            )
        if n > 1 and self.target == "disagreement":
            raise ValueError("'disagreement' scores one design. For a batch, use `target='model'`.")
        return n

    def price(self, design: Design) -> float:
        if self.cost is None:
            return 1.0
        cost = np.asarray(self.cost(design))
        return number_between("cost(design)", cost.item() if cost.size == 1 else cost, 0)


@dataclass(order=True)
class _Scored:
    score: float
    design: Design = field(compare=False)


class _Judge:
    """Scenarios, and the summed matrix of the designs that are settled."""

    def __init__(self, scenarios: Scenarios, goal: Goal) -> None:
        self.scenarios, self.goal = scenarios, goal
        self._settled, self._slot, self._before = scenarios.nothing, 0, 0.0

    def settle(self, designs: dict[int, Design], afresh: bool = False) -> None:
        matrices = (self.scenarios.matrix(design, slot) for slot, design in designs.items())
        self._settled = sum(matrices, self.scenarios.nothing if afresh else self._settled)

    def open(self, slot: int, typical: Sequence[Design]) -> None:
        scenarios, self._slot = self.scenarios, slot
        scenarios.soften([self._settled + scenarios.matrix(design, slot) for design in typical])
        self._before = scenarios.value(self._settled)

    def score(self, design: Design) -> float:
        scenarios = self.scenarios
        if self.goal.target == "disagreement":
            gain = scenarios.disagreement(design)
        else:
            gain = scenarios.value(self._settled + scenarios.matrix(design, self._slot))
            gain -= self._before
        # Where nothing is to be gained, the cheapest design is the best.
        return max(gain, 1e-12 * abs(self._before)) / self.goal.price(design)


def best_batch(
    beliefs: Sequence[Belief],
    probabilities: np.ndarray,
    candidates: Candidates,
    goal: Goal,
    n: int,
    rng: np.random.Generator,
    *,
    pending: Sequence[Design] = (),
    tried: Sequence[Design] = (),
    funds: float = np.inf,
    progressbar: bool = False,
) -> list[Design]:
    """Up to ``n`` designs to add to the ``pending`` ones, for no more than ``funds`` in all."""
    judges = [
        _Judge(Scenarios(beliefs, probabilities, goal.target, count, rng), goal)
        for count in (min(_SCREENING_PARTICLES, goal.particles), goal.particles)
    ]
    batch, added = dict(enumerate(pending)), dict(enumerate(pending))
    slots = list(range(len(pending), len(pending) + n)) * (2 if 1 < n <= _REVISED else 1)
    with progress_bar("Choosing designs", len(slots), progressbar, transient=True) as advance:
        for slot in slots:
            former = [batch.pop(slot)] if slot in batch else []
            for judge in judges:
                judge.settle(batch if former else added, afresh=bool(former))
            left = funds - sum(goal.price(d) for k, d in batch.items() if k >= len(pending))
            best = _best(judges, candidates, slot, rng, [*tried, *batch.values()], former, left)
            if best is None:
                break
            batch[slot], added = best, {slot: best}
            advance(1)
    return [batch[slot] for slot in sorted(batch)[len(pending) :]]


def _best(
    judges: list[_Judge],
    candidates: Candidates,
    slot: int,
    rng: np.random.Generator,
    tried: Sequence[Design],
    former: list[Design],
    funds: float,
) -> Design | None:
    rough, fine = judges

    def affordable(designs: Sequence[Design]) -> list[Design]:
        return [design for design in designs if fine.goal.price(design) <= funds]

    def scored(judge: _Judge, designs: Sequence[Design]) -> list[_Scored]:
        return [_Scored(judge.score(design), design) for design in affordable(designs)]

    def polished(judge: _Judge, best: _Scored, steps: Sequence[float]) -> _Scored:
        for dial in range(candidates.size):
            best = max([best, *scored(judge, candidates.along(best.design, dial, steps))])
        return best

    dials = candidates.size
    designs = affordable(candidates.spread(32 + 8 * dials, rng, tried))
    if len(designs) > _FINALISTS:
        rough.open(slot, designs[:: len(designs) // 6])
        ranked = sorted(scored(rough, designs), reverse=True)
        for _ in range(3 + dials // 2):
            parents = [entry.design for entry in ranked[: 3 + dials // 2]]
            children = candidates.around(parents, 10 + 2 * dials, rng)
            ranked = sorted([*ranked, *scored(rough, children)], reverse=True)
        # The leaders are near copies of each other, so some runners-up go through as well.
        places = np.geomspace(_FINALISTS // 2, max(len(ranked) // 3, _FINALISTS), _FINALISTS // 2)
        finalists = [polished(rough, ranked[0], (1, 0.2, 0.04)), *ranked[: _FINALISTS // 2]]
        designs = distinct(entry.design for entry in finalists + [ranked[int(k)] for k in places])
    if not (designs := affordable(designs + former)):
        return None
    fine.open(slot, designs[:2])
    return polished(fine, max(scored(fine, designs)), (0.12, 0.02)).design
