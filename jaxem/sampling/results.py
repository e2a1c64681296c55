"""What `gibbs` returns."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np

from jaxem.core import text
from jaxem.core.numerics import tree_take
from jaxem.engine.scoring import Scorer
from jaxem.models.topics import model as topic_model
from jaxem.models.topics.lda import LDA, LDAParams
from jaxem.sampling import diagnostics
from jaxem.sampling.chains import Record, matched
from jaxem.sampling.posterior import Posterior

# Above this R-hat, draws are taken not to come from one distribution.
MOST_R_HAT = 1.05
# One chain's halves differ more by chance than all halves do on average.
MOST_OWN_R_HAT = 1.2
# Below this share of accepted steps, more steps would pay.
LEAST_ACCEPTANCE = 0.5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GibbsFit:
    """The posterior means of one chain, by default the best, and the traces of all."""

    model: LDA
    columns: tuple[str, ...] | None
    chain_params: LDAParams
    """`params` with a leading axis of chains, whose topics are numbered like the best chain's."""
    log_joint: np.ndarray
    """`[chains, sweeps]`: log p(words, topics of tokens) after each sweep, warm-up included."""
    warmup: int
    acceptance: float
    """The share of steps after the warm-up that passed the Metropolis-Hastings test."""
    steps: int
    uncollapsed: tuple[int, int]
    """How many documents and how many words had their probabilities sampled."""
    index: int
    """The chain that `params` are from. The best has the highest mean log-joint after warm-up."""

    @classmethod
    def collect(
        cls,
        model: LDA,
        columns: tuple[str, ...] | None,
        post: Posterior,
        record: Record,
        warmup: int,
    ) -> Self:
        """The result of a run."""
        best = int(record.log_joint[:, warmup:].mean(axis=1).argmax())
        each = [tree_take(record.counts, i) for i in range(len(record.log_joint))]
        each = [c if c is each[best] else matched(c, each[best], model.alpha) for c in each]
        params = LDAParams(
            np.stack([counts.words.T for counts in each]) + model.eta,
            np.stack([counts.documents for counts in each]) + model.alpha,
        )
        documents, words = post.schedule
        return cls(
            model,
            columns,
            params,
            record.log_joint,
            warmup,
            float(record.acceptance[:, warmup:].mean()),
            len(words.counted),
            (len(documents.uncollapsed), len(words.uncollapsed)),
            best,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def chains(self) -> list[Self]:
        """The result as each chain sees it."""
        return [dataclasses.replace(self, index=i) for i in range(len(self.log_joint))]

    @property
    def params(self) -> LDAParams:
        """As variational EM gives them: mean counts after the warm-up, plus the priors."""
        return tree_take(self.chain_params, self.index)

    @property
    def topics(self) -> np.ndarray:
        """`[k, words]`: each topic's probabilities."""
        return self.model.extras()["topics"](self)

    @property
    def trace(self) -> np.ndarray:
        """This chain's row of `log_joint`."""
        return self.log_joint[self.index]

    @property
    def r_hat(self) -> float:
        """The split, rank-normalised R-hat of the log-joint after the warm-up, over all chains."""
        return diagnostics.r_hat(self.log_joint[:, self.warmup :])

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.model, self.params, self.columns)

    def posterior(self, counts: Any) -> np.ndarray:
        """`[documents, k]`: the topic shares of new documents, folded in as LDA's are."""
        return self._scorer("posterior", self._scorer.read(counts))

    def predict(self, counts: Any) -> np.ndarray:
        """The largest topic of each new document."""
        return self._scorer("predict", self._scorer.read(counts))

    def log_prob(self, counts: Any) -> np.ndarray:
        """LDA's lower bound on the log-probability of each new document."""
        return self._scorer("log_prob", self._scorer.read(counts))

    def perplexity(self, counts: Any) -> float:
        """exp(-log_prob for each token), comparable with that of a variational fit."""
        return topic_model.perplexity(self, counts)

    def top_words(self, vocabulary: Any = None, n: int = 10) -> list[list]:
        """The `n` likeliest words of each topic."""
        return topic_model.top_words(self, vocabulary, n)

    @property
    def notes(self) -> list[str]:
        """Whatever a user should know before relying on this result."""
        kept, found = self.log_joint[:, self.warmup :], []
        if np.isnan(self.r_hat):
            found.append(f"R-hat needs {diagnostics.MIN_DRAWS} sweeps after the warm-up.")
        elif self.r_hat > MOST_R_HAT:
            drifting = sum(diagnostics.r_hat(chain[None]) > MOST_OWN_R_HAT for chain in kept)
            cause = (
                f"The log-joint is still moving in {drifting} of "
                f"{text.counted(len(kept), 'chain')}; raise sweeps."
                if drifting
                else "Each is steady, so they are in different modes or need more sweeps."
            )
            found.append(
                f"The chains have not mixed (R-hat is over {MOST_R_HAT}), so these topics describe "
                f"one region of the posterior, not all of it. {cause}"
            )
        if self.acceptance < LEAST_ACCEPTANCE:
            found.append("Most steps were rejected, which slows the chains; raise steps.")
        return found

    def __repr__(self) -> str:
        (chains, sweeps), params = self.log_joint.shape, self.params
        n_docs, n_words = len(params.doc_topic), params.topic_word.shape[1]
        means = self.log_joint[:, self.warmup :].mean(axis=1)
        others = f" (all chains: {means.min():.1f} to {means.max():.1f})" * (chains > 1)
        lines = [
            f"{self.model.name} by Gibbs sampling on {text.counted(n_docs, 'document')} x "
            f"{text.counted(n_words, 'word')}, {text.counted(int(self.model.n_tokens), 'token')}",
            f"{text.counted(chains, 'chain')} of {text.counted(sweeps, 'sweep')} "
            f"({self.warmup:,} warm-up), R-hat {self.r_hat:.3f}, "
            f"{self.acceptance:.1%} of steps accepted",
            f"chain {self.index}: mean log-joint {means[self.index]:.1f}{others}",
            self.model.describe(params, text.column_names(self.columns, n_words)),
            *map(text.note, self.notes),
        ]
        return "\n".join(lines)
