"""The models that `--model` names, and the options that belong to each."""

import argparse
from typing import Any, NamedTuple

import jaxem
from jaxem.cli.options import at_least

LIKELIHOOD = ("objective", "log_likelihood", "bic", "aic", "n_params")
TOPIC_OPTIONS = ("vocabulary", "top", "transpose")


class Choice(NamedTuple):
    """A class in `jaxem`, by name so that `--help` need not import it."""

    name: str
    scores: tuple[str, ...]
    """The attributes of a fit that its JSON holds."""
    settings: tuple[str, ...] = ()
    """The options that are passed to the class."""
    topics: bool = False

    @property
    def options(self) -> tuple[str, ...]:
        """The options that apply to this model but not to all."""
        return self.settings + TOPIC_OPTIONS * self.topics


MODELS = {
    "gaussian": Choice("GaussianMixture", LIKELIHOOD, ("covariance",)),
    "kmeans": Choice("KMeans", ("objective", "inertia")),
    "plsa": Choice("PLSA", ("objective", "log_likelihood"), ("alpha", "eta"), topics=True),
    "lda": Choice("LDA", ("objective", "alpha"), ("alpha", "eta"), topics=True),
}


def _alpha(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or auto, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that make a model."""
    add = parser.add_argument_group("model").add_argument
    add("-k", type=at_least(1), required=True, help="the number of components, clusters or topics")
    add("-m", "--model", choices=MODELS, default="gaussian", help="(default: gaussian)")
    add(
        "--covariance",
        choices=("full", "diag", "tied", "spherical"),
        help="the form of a Gaussian mixture's covariances (default: full)",
    )
    add = parser.add_argument_group("topic models (plsa and lda)").add_argument
    add("--vocabulary", metavar="FILE", help="the word of each column, one a line")
    add("--top", type=at_least(1), metavar="N", help="list every topic with its N top words")
    add("--transpose", action="store_const", const=True, help="the matrix is words by documents")
    add("--alpha", type=_alpha, help="the Dirichlet prior on a document's topics; lda takes auto")
    add("--eta", type=float, help="the Dirichlet prior on a topic's words")


def choose(args: argparse.Namespace) -> Choice:
    """The model asked for, or an error if an option belongs to another."""
    choice = MODELS[args.model]
    for name, other in MODELS.items():
        for option in other.options:
            if option not in choice.options and getattr(args, option) is not None:
                raise ValueError(f"--{option} does not apply to --model {args.model}; try {name}.")
    return choice


def given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """The options that the user gave. The others are left to the library's defaults."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def build(choice: Choice, args: argparse.Namespace) -> "jaxem.Model":
    """The model itself."""
    return getattr(jaxem, choice.name)(args.k, **given(args, choice.settings))
