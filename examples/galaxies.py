"""How many optima has a mixture of four Gaussians on the galaxies data, and what are they?

    python examples/galaxies.py [--restarts 1000] [--plot galaxies.png]

The data are the speeds of 82 galaxies (Postman, Huchra and Geller 1986; Roeder 1990), read from
data/galaxies.csv in the folder that JAXEM_REFERENCE names. Without it, 82 speeds are drawn from a
mixture like the one that fits them best.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pandas as pd

import jaxem

SPEED = "speed (1,000 km/s)"


def speeds() -> pd.DataFrame:
    if folder := os.environ.get("JAXEM_REFERENCE"):
        return pd.DataFrame({SPEED: pd.read_csv(Path(folder, "data", "galaxies.csv")).v1000})
    print("JAXEM_REFERENCE is not set, so these speeds are generated.\n")
    means, sds = np.repeat([[9.7, 19.7, 21.9, 33], [0.4, 0.4, 2.3, 0.9]], [7, 17, 55, 3], axis=1)
    return pd.DataFrame({SPEED: np.random.default_rng(0).normal(means, sds)})


def plot(census: jaxem.Census, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 3.6), layout="constrained")
    axes = figure.subplots(1, 3, width_ratios=[4, 3, 3])
    jaxem.plot.traces(census, ax=axes[0]).set_title(f"{len(census.restarts):,} restarts")
    jaxem.plot.optima(census, ax=axes[1]).set_title(f"their {len(census)} optima")
    jaxem.plot.components(census[0].fit, ax=axes[2]).set_title("the best maximum")
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--restarts", type=int, default=1000)
    parser.add_argument("--plot", type=Path, help="draw the study to this file, with matplotlib")
    options = parser.parse_args()
    x, model = speeds(), jaxem.GaussianMixture(4)

    census = jaxem.optima(jaxem.fit(model, x, restarts=options.restarts))
    best, highest = census[0], max(census, key=lambda one: one.log_likelihood)
    print(census, "", "The best optimum:", best.report, "", sep="\n")
    if highest is not best:
        print(f"The highest log-likelihood, {highest.log_likelihood:.2f}, is no answer:")
        print(highest.report, end="\n\n")

    # Starts from random responsibilities lie near this point, where EM's steps gain nothing.
    twins = {"weights": [0.25] * 4, "means": [x[SPEED].mean()] * 4}
    twins["covariances"] = [x[SPEED].var(ddof=0)] * 4
    stuck = jaxem.fit(model, x, init=twins, algorithm=jaxem.EM())
    report = jaxem.diagnose(stuck)
    print(f"From four equal components, EM says '{stuck.status}' at {stuck.log_likelihood:.2f}.")
    print(report, f"That leads to {report.escape().log_likelihood:.2f}.", "", sep="\n")

    print(jaxem.bootstrap(best.fit, 500))
    if options.plot:
        plot(census, options.plot)


if __name__ == "__main__":
    main()
