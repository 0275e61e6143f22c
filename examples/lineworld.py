"""Three hypotheses about four points, each fitted four ways and held against the exact answer."""

from pathlib import Path

import numpy as np
from models import DEGREES, polynomial

import pymc_scientist as pms

OUTPUT = Path("output")
OUTPUT.mkdir(exist_ok=True)
SEEDED = {"random_seed": 1, "progressbar": False}

for name, degree in DEGREES.items():
    with polynomial(degree):
        network = pms.train("npe", simulations=3000, **SEEDED)
        results = {
            "exact": pms.sample("exact", **SEEDED),
            "importance": pms.sample("importance", particles=1_000_000, **SEEDED),
            "tempered": pms.sample("tempered", keep_particles=True, **SEEDED),
            "npe": network.sample(**SEEDED),  # warns that a constant cannot produce the data
        }
        exact = results["exact"]
        mean, evidence = exact["exact"]["mean"].values, exact["posterior"].attrs["log_evidence"]
        print(f"\n{name}: exact mean {mean.round(5)}, log evidence {evidence:.5f}")
        print(pms.agreement(results, reference="exact", **SEEDED).round(3).to_string())

        report = pms.calibrate(network, datasets=1000, **SEEDED)
        print("NPE's 95% intervals over 1,000 data sets:")
        print(pms.verdict(report).round(3).to_string())

        if name == "line":
            band = pms.predict(exact, {"x": np.linspace(-3, 3, 25)}, **SEEDED)
            figures = {
                "posteriors": pms.plot_posteriors(
                    results, reference="exact", truth={"theta": [1, 2]}
                ),
                "particles": pms.plot_particles(results["tempered"]),
                "losses": pms.plot_losses(network),
                "calibration": pms.plot_calibration(report),
                "predictive": pms.plot_predictive(band, exact),
            }
            for title, figure in figures.items():
                figure.savefig(OUTPUT / f"lineworld_{title}.png")
