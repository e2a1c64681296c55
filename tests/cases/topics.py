import numpy as np

from jaxem import LDA, PLSA
from tests.cases import LawCase

rng = np.random.default_rng(0)
TOPICS = rng.dirichlet(np.full(12, 0.7), 2)
X = rng.multinomial(rng.integers(100, 200, 20), rng.dirichlet([0.5, 0.5], 20) @ TOPICS)

EXEMPT = {"test_statistics_add_over_chunks": "Half of a corpus has other parameters."}

CASES = {
    "plsa": LawCase(PLSA(2, alpha=1.5, eta=2.0), X, len(X), gradient_em=False, exempt=EXEMPT),
    "lda": LawCase(LDA(2, alpha=[0.4, 0.6], eta=0.7), X, len(X), exempt=EXEMPT),
}
