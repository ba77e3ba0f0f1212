"""Free text as a few numbers: latent semantic analysis of its hashed words."""

from __future__ import annotations

from typing import Any

import numpy as np

_BUCKETS = 2**12
_COMPONENTS = 16
_LEAST_TEXTS = 5  # that a word must occur in
_MOST_FITTED_TEXTS = 10_000
_CHUNK_TEXTS = 10_000


def _hashed(texts: np.ndarray) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    return HashingVectorizer(n_features=_BUCKETS, alternate_sign=False, binary=True).transform(
        texts
    )


def fit_words(texts: np.ndarray) -> np.ndarray | None:
    """The projection of hashed words, of shape (buckets, components), or None if few recur."""
    from sklearn.utils.extmath import randomized_svd

    words = _hashed(texts[:: -(-len(texts) // _MOST_FITTED_TEXTS)])
    counts = words.getnnz(axis=0)
    by_chance = 3 * np.median(counts)  # words that occur once fill the buckets evenly
    common = np.flatnonzero((counts >= _LEAST_TEXTS + by_chance) & (counts < words.shape[0] - 1))
    if len(common) < 2:
        return None
    idf = np.log(words.shape[0] / counts[common])
    weighted = words[:, common].multiply(idf).tocsr()
    axes = randomized_svd(weighted, min(_COMPONENTS, *weighted.shape), random_state=0)[2]
    projection = np.zeros((_BUCKETS, len(axes)), np.float32)
    projection[common] = (axes * idf).T
    return projection


def project_words(texts: np.ndarray, projection: np.ndarray) -> np.ndarray:
    """The components of each text, of shape (n_texts, components)."""
    starts = range(0, len(texts), _CHUNK_TEXTS)
    return np.vstack([_hashed(texts[at : at + _CHUNK_TEXTS]) @ projection for at in starts])
