"""The models that `--model` names, and the options that belong to each."""

import argparse
import re
from typing import Any, NamedTuple

import jaxem
from jaxem.cli.options import at_least

LIKELIHOOD = ("objective", "log_likelihood", "bic", "aic", "n_params")
FORMS = ("full", "tied", "diag", "spherical")
# A range of k with more values than this is a slip.
MOST_MODELS = 1000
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


def _ks(text: str) -> list[int]:
    found: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:(?:\.\.|-|:)(\d{1,9}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not (0 < len(span) <= MOST_MODELS and span.start):
            raise argparse.ArgumentTypeError(
                f"expected a range such as 2..8, or whole numbers of at least 1, not {text!r}"
            )
        found += span
    return sorted(set(found))


def _forms(text: str) -> list[str]:
    forms = FORMS if text == "all" else text.split(",")
    if not set(forms) <= set(FORMS):
        raise argparse.ArgumentTypeError(f"expected {', '.join(FORMS)} or all, not {text!r}")
    return list(dict.fromkeys(forms))


def add_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    """Declare the options that make a model, or `several` to choose among."""
    add = parser.add_argument_group("model").add_argument
    about = "the number of components, clusters or topics" + "; 2..8 or 2,4 to choose one" * several
    add("-k", type=_ks if several else at_least(1), required=True, help=about)
    add("-m", "--model", choices=MODELS, default="gaussian", help="(default: gaussian)")
    about = "the form of a Gaussian mixture's covariances (default: full)"
    if several:
        about += f": {', '.join(FORMS)}; a list of those, or all, to choose one"
        add("--covariance", type=_forms, metavar="FORM", help=about)
        add("--criterion", choices=("bic", "icl", "aic"), help="what to choose by (default: bic)")
    else:
        add("--covariance", choices=FORMS, help=about)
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
