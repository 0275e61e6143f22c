"""Reading format version 1, by rewriting its content as the records of version 2.

Version 1 named classes, and left part of each architecture to the code. The constants here are
what that code used, and must never change. Nothing else in the package knows of version 1.
"""

from collections.abc import Callable
from typing import Any

type Fields = dict[str, Any]

_SAME_FIELDS = {
    "Box": "box",
    "Bumps": "bumps",
    "Components": "components",
    "DiscrepancyReading": "discrepancy_link",
    "Features": "features",
    "GaussianMixture": "gaussian_mixture",
    "GaussianProcesses": "gaussian_processes",
    "Gaussianiser": "gaussianiser",
    "Inputs": "gp_inputs",
    "JointMixture": "joint_mixture",
    "LearnedPrior": "learned_prior",
    "LinearGaussian": "linear_gaussian",
    "MixtureFlow": "mixture_flow",
    "Proposal": "proposal",
    "Provenance": "provenance",
    "RatioReading": "ratio_link",
    "Record": "record",
    "Reduction": "reduction",
    "Simplex": "simplex",
    "Spending": "spending",
    "StudyState": "study_state",
    "SuccessModel": "success_model",
    "Typicality": "typicality",
}
_LOG_SCALE_LIMIT = 9.0


def upgraded(value: Any) -> Any:
    """A value of a version-1 manifest, as one of version 2."""
    match value:
        case {"class": name, "fields": fields}:
            fields = {key: upgraded(item) for key, item in fields.items()}
            if name in _SAME_FIELDS:
                return _record(_SAME_FIELDS[name], **fields)
            return _CHANGED[name](fields)
        case {"dict": items}:
            return {"dict": {key: upgraded(item) for key, item in items.items()}}
        case {"list": items}:
            return {"list": list(map(upgraded, items))}
        case {"tuple": items}:
            return {"tuple": list(map(upgraded, items))}
    return value


def _record(tag: str, /, **fields: Any) -> Fields:
    return {"record": tag, "version": 1, "fields": fields}


def _some(fields: Fields, *names: str) -> Fields:
    """Those that are present: files of the first release lack a few, which have defaults."""
    return {name: fields[name] for name in names if name in fields}


def _density(fields: Fields) -> Fields:
    config = fields["config"]["dict"]
    if config:
        features, context = config["features"], config["context"]
        config |= {"depth": 2, "log_scale_limit": _LOG_SCALE_LIMIT}
        config["embedding_shape"] = {"dict": {"width": 32, "features": 12, "standardised": False}}
        if config["estimator"] == "mixture":
            few = {1: 10, 2: 24, 3: 12, 4: 12}
            config["components"] = few.get(features, 8 if features <= 8 else 3)
            config["full_covariance"] = features <= 20
        if config["estimator"] == "autoregressive":
            config |= {"components": 4 if context else 8, "context_share": 0.5 if context else 0.0}
        if config["estimator"] == "flow":
            hidden = {"tuple": [64, 64]}
            config["flow"] = {"dict": {"transforms": 3, "bins": 10, "hidden_features": hidden}}
    return _record("conditional_density", **fields)


def _estimator(tag: str, fields: Fields, **own: Any) -> Fields:
    return _record(tag, **_some(fields, "amortised", "notes", "provenance", "sampler"), **own)


def _side_terms(fields: Fields, scaler: Fields | None = None) -> Fields:
    success = fields.get("success")
    return _record(
        "side_terms",
        success=success and _record("success_chance", scaler=scaler, model=success),
        truncation=fields.get("region"),
        box=fields.get("box"),
    )


def _neural_likelihood(fields: Fields) -> Fields:
    kept = _some(fields, "scaler", "features", "trials", "counts", "limits", "density")
    counts = fields["provenance"]["fields"]["spending"]["fields"]["counts"]["dict"]
    return _estimator(
        "likelihood_estimator",
        fields,
        likelihood=_record("vector_likelihood", **kept),
        runs=counts["simulations"],
        terms=_side_terms(fields, fields["scaler"]),
    )


def _surrogate(fields: Fields) -> Fields:
    kept = _some(fields, "inputs", "process", "outputs", "units")
    return _estimator(
        "gp_estimator",
        fields,
        surrogate=_record("gp_likelihood", link=fields["reading"], **kept),
        terms=_side_terms(fields, fields["inputs"]["fields"]["scaler"]),
    )


def _posterior_model(fields: Fields) -> Fields:
    inputs = _record(
        "posterior_inputs",
        trials=fields.get("trials", 1),
        raw_weight=0.2 if fields["keeps_raw"] else 0.0,
        **_some(fields, "features", "raw_shape", "raw_scaler"),
    )
    return _record("posterior_density", inputs=inputs, **_some(fields, "gaussianiser", "density"))


_CHANGED: dict[str, Callable[[Fields], Fields]] = {
    "ConditionalDensity": _density,
    "MaskedLayers": lambda f: _record("masked_layers", **f, log_scale_limit=_LOG_SCALE_LIMIT),
    "NeuralLikelihood": _neural_likelihood,
    "NeuralPosterior": lambda f: _estimator("posterior_estimator", f, posterior=f["posterior"]),
    "NeuralRatio": lambda f: _estimator("ratio_estimator", f, posterior=f["posterior"]),
    "PosteriorModel": _posterior_model,
    "Region": lambda f: _record("truncation", **f, steepness=3.0),
    "Scaler": lambda f: _record("scaler", **f, knee=4.0),
    "SummaryReading": lambda f: _record(
        "synthetic_link", **_some(f, "observed", "whitening"), variance_slopes=f.get("drift")
    ),
    "Surrogate": _surrogate,
}
