"""Write api.md from the docstrings: python docs/build_reference.py"""

import inspect
from pathlib import Path

import pymc_scientist as pms
from pymc_scientist.estimators.gaussian_process import ProcessEstimator
from pymc_scientist.estimators.likelihood import SurrogateEstimator
from pymc_scientist.estimators.posterior import PosteriorEstimator

PAGE = Path(__file__).with_name("api.md")
INTERNAL = {
    *("answer", "bind", "create", "draw_many", "engine"),
    *("problem_for", "require_amortised", "restore", "simulating", "surrogate", "with_data"),
    *("after", "learned", "log_factor", "restore_network", "with_modules"),
    *("add_round", "query", "requests", "transaction"),
}


def entry(level, name, thing):
    heading = name
    if inspect.isfunction(thing) or (
        inspect.isclass(thing) and not issubclass(thing, Exception | tuple)
    ):
        signature = inspect.signature(thing)
        bare = [
            p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
        ]
        heading += str(inspect.Signature(bare)) * (
            not isinstance(thing, type) or name in ("Draws", "Problem", "Store", "Study")
        )
    text = inspect.getdoc(thing).partition("\n\nMethod '")[0]
    return f"{'#' * level} {name}\n\n```text\n{heading}\n\n{text}\n```\n"


def build():
    parts = ["# API reference\n\nBuilt from the docstrings by `docs/build_reference.py`.\n"]
    public = [getattr(pms, name) for name in pms.__all__]
    parts += ["## Functions\n", *(entry(3, f.__name__, f) for f in public if inspect.isfunction(f))]
    parts += ["## Methods\n", *(entry(3, k, f) for k, f in pms.methods()["function"].items())]
    parts.append("## Classes\n")
    for cls in [
        *filter(inspect.isclass, public),
        SurrogateEstimator,
        ProcessEstimator,
        PosteriorEstimator,
    ]:
        parts.append(entry(3, cls.__name__, cls))
        for name in vars(cls):
            member = getattr(cls, name)
            member = getattr(member, "__func__", member)
            is_code = (
                inspect.isfunction(member) or hasattr(member, "fget") or hasattr(member, "func")
            )
            hidden = name in INTERNAL or (cls is pms.Store and name in ("save", "results"))
            if is_code and member.__doc__ and not name.startswith("_") and not hidden:
                parts.append(entry(4, f"{cls.__name__}.{name}", member))
    return "\n".join(parts).replace("(cls, ", "(")


if __name__ == "__main__":
    PAGE.write_text(build())
