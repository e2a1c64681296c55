"""`gibbs`: check the input, run the chains, and collect the result."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from jaxem.core import checks, text
from jaxem.engine.devices import choose, local
from jaxem.engine.monitor import bar_delay
from jaxem.engine.starts import seed_words
from jaxem.models.topics.lda import LDA
from jaxem.sampling import chains as sampler
from jaxem.sampling import draws
from jaxem.sampling.posterior import Posterior
from jaxem.sampling.results import GibbsFit
from jaxem.sampling.schedule import default_steps

# Tokens and cells of the count tables are numbered in 32 bits, with room for padding.
MOST_INDEXED = 2**30
# Bytes for each token while the schedule is made; and for each chain, by token and by table cell.
SCHEDULE_BYTES, TOKEN_BYTES, CELL_BYTES = 200, 16, 40


def _check_model(model: Any) -> None:
    if not isinstance(model, LDA):
        got = getattr(model, "name", type(model))
        raise ValueError(f"gibbs takes an LDA first, as in gibbs(LDA(10), counts); got {got}.")
    if model.learns_alpha:
        raise ValueError(
            'gibbs samples with alpha held fixed, so it cannot take alpha="auto". Give numbers, '
            "such as the learned `fit(model, counts).alpha`."
        )


def _check_whole(counts: sparse.csr_array, columns: tuple[str, ...] | None) -> None:
    if (fractions := counts.data % 1 > 0).any():
        cell = int(fractions.argmax())
        row, j = (int(axis[cell]) for axis in counts.tocoo().coords)
        raise ValueError(
            f"counts has {float(counts.data[cell])} at row {row}, column "
            f"{j if columns is None else repr(columns[j])}; gibbs gives each token a topic, so it "
            "needs whole numbers. `fit` takes fractions."
        )


def _check_size(counts: sparse.csr_array, k: int, chains: int, sweeps: int) -> None:
    tokens, cells = counts.sum(), sum(counts.shape) * np.prod(draws.grid(k))
    what = f"{tokens:,.0f} tokens in {text.counted(k, 'topic')}"
    if max(tokens, cells) > MOST_INDEXED:
        raise ValueError(
            f"{what} are too many for gibbs, which takes {MOST_INDEXED:,} tokens, and as many "
            "documents and words times topics; use `fit`."
        )
    checks.require_memory(
        SCHEDULE_BYTES * tokens + chains * (TOKEN_BYTES * (tokens + sweeps) + CELL_BYTES * cells),
        f"Running {text.counted(chains, 'chain')} on {what}",
        "run fewer chains, or use `fit`, which keeps nothing for each token",
    )


@contextlib.contextmanager
def _bar(progress: bool | None, sweeps: int) -> Iterator[Callable[[np.ndarray], None]]:
    if (delay := bar_delay(progress)) == np.inf:
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc="jaxem", total=sweeps, unit="sweep", leave=False, delay=delay) as bar:

        def report(log_joint: np.ndarray) -> None:
            bar.set_postfix_str(f"best log-joint {log_joint[:, -1].max():.2f}", refresh=False)
            bar.update(log_joint.shape[1] - bar.n)

        yield report


def gibbs(
    model: LDA,
    counts: Any,
    *,
    chains: int = 4,
    sweeps: int = 1000,
    warmup: int | None = None,
    steps: int | None = None,
    seed: Any = 0,
    progress: bool | None = None,
    devices: Any = None,
) -> GibbsFit:
    """Sample LDA's exact posterior, and return the mean topics of the best chain.

    Args:
        model: an `LDA` with fixed alpha.
        counts: documents by words, sparse or dense, in whole numbers.
        chains: how many independent chains to run. All are kept.
        sweeps: how many times each chain resamples every token, warm-up included.
        warmup: how many of the first sweeps are left out of the means and R-hat; half by default.
        steps: how many parts a sweep has, each resampled in parallel. Documents and words of
            more than half this many tokens are not collapsed. Any number samples the same
            posterior; the default suits the corpus and the device.
        seed: an int or a JAX key.
        progress: whether to show a bar. By default, on long runs in a terminal or notebook.
        devices: "cpu", "gpu" or a JAX device.
    """
    _check_model(model)
    chains, sweeps = checks.whole_number("chains", chains), checks.whole_number("sweeps", sweeps)
    warmup = sweeps // 2 if warmup is None else checks.whole_number("warmup", warmup, 0)
    if warmup >= sweeps:
        raise ValueError(f"warmup is {warmup}, which leaves none of the {sweeps} sweeps to keep.")
    steps = None if steps is None else checks.whole_number("steps", steps)
    words, device = seed_words(seed), local(choose(devices))[0]
    bound, data = model.bind(model.read(counts))
    matrix = data.x.matrix
    _check_whole(matrix, data.columns)
    _check_size(matrix, model.k, chains, sweeps)

    n_tokens = int(matrix.sum())
    # With twice as many steps as tokens, everything is collapsed.
    steps = min(steps or default_steps(n_tokens, device.platform), 2 * n_tokens)
    post = Posterior.of(matrix, model.alpha, float(model.eta), steps)
    with _bar(progress, sweeps) as report:
        record = sampler.run(post, words, chains, warmup, sweeps, device, report)
    return GibbsFit.collect(bound, data.columns, post, record, warmup)
