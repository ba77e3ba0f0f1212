"""Encode free text by latent semantic analysis of its hashed words."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

_N_BUCKETS = 2**12
_N_COMPONENTS = 16
_MIN_TEXTS = 5  # a word must occur in this many texts
_MAX_FITTED_TEXTS = 10_000


def _hashed(texts: np.ndarray) -> sparse.csr_matrix:
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(n_features=_N_BUCKETS, alternate_sign=False, binary=True)
    return vectorizer.transform(texts)


def fit_words(texts: np.ndarray) -> np.ndarray | None:
    """Fit a projection of shape (n_buckets, n_components). None if too few words recur."""
    words = _hashed(texts[:: -(-len(texts) // _MAX_FITTED_TEXTS)])
    counts = words.getnnz(axis=0)
    by_chance = 3 * np.median(counts)  # words that occur once fill the buckets evenly
    common = np.flatnonzero((counts >= _MIN_TEXTS + by_chance) & (counts < words.shape[0] - 1))
    if len(common) < 2:
        return None
    idf = np.log(words.shape[0] / counts[common])
    weighted = words[:, common].multiply(idf).tocsr()
    components = randomized_svd(weighted, min(_N_COMPONENTS, *weighted.shape), random_state=0)[2]
    projection = np.zeros((_N_BUCKETS, len(components)), np.float32)
    projection[common] = (components * idf).T
    return projection


def project_words(texts: np.ndarray, projection: np.ndarray) -> np.ndarray:
    """Project texts to an array of shape (n_texts, n_components)."""
    return _hashed(texts) @ projection
