"""Build a kernel between the vocabularies of two tokenizers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np
from scipy import sparse

from skens._utils._checks import is_number
from skens.costs._matrices import Similarity
from skens.costs._names import check_ordered, is_group

_UNIFORM_MASS = 1e-4  # spread evenly over all targets, so that none is ruled out
_RANK_OFFSET = 0.02  # of the vocabulary size; the first ids are bytes, not frequent tokens
_LONGER_WEIGHT = 0.1  # weight of a longer token, relative to an exact match of the same rank
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class _Byte(bytes):
    """The text of one of SentencePiece's fallback tokens, such as <0x0A>."""


class _Tokenizer(Protocol):
    def get_vocab(self) -> Mapping[str, int]: ...


_Vocabulary: TypeAlias = _Tokenizer | Mapping[Any, int] | Iterable[str | bytes]


def from_vocabularies(
    source: _Vocabulary, target: _Vocabulary, *, shape: tuple[int, int] | None = None
) -> Similarity:
    """Map a language model's next token to another tokenizer's vocabulary, by prefix.

    A token goes to the longest target token that its text starts with, which is itself if both
    vocabularies have it. It also gives a share to each longer target token that `source` would
    start with it. Tokenizers number their tokens by falling frequency, so the share falls with the
    target's id. The two end-of-text tokens are linked.

    Parameters
    ----------
    source, target : tokenizer, dict or list
        A Hugging Face tokenizer, or anything else with ``get_vocab()``; or a dict from token to
        id; or the tokens in the order of their ids, as text or bytes. The spellings of byte-level
        BPE ("Ġcar"), SentencePiece ("▁car") and WordPiece ("##car") are understood. Against a
        vocabulary without capitals, case is ignored.
    shape : (int, int), optional
        The numbers of the two models' outputs, if they are padded beyond their vocabularies.

    Returns
    -------
    Similarity
        With a row for each id of `source` and a column for each of `target`, aligned by position.

    Examples
    --------
    >>> from skens.costs import from_vocabularies
    >>> from_vocabularies(["a", "car", "carts"], ["a", "c", "car", "cart"]).to_numpy().round(1)
    array([[1. , 0. , 0. , 0. ],
           [0. , 0. , 0.9, 0.1],
           [0. , 0. , 0. , 1. ]])
    """
    (rows, n_rows), (columns, n_columns) = _tokens("source", source), _tokens("target", target)
    shape = _checked_shape(shape, n_rows, n_columns)
    shorter = set(_longest_prefixes(rows, columns))
    ends: Any = tuple(getattr(each, "eos_token_id", None) for each in (source, target))
    if None not in ends:
        shorter = {pair for pair in shorter if pair[0] != ends[0]} | {ends}
    longer = {(row, column) for column, row in _longest_prefixes(columns, rows)} - shorter
    if not shorter:
        raise ValueError(
            "No token of source starts with a token of target. Give two tokenizers, or their "
            "tokens as the text that they stand for."
        )
    row, column = np.array([*sorted(shorter), *sorted(longer)]).T
    weights = 1 / (column + _RANK_OFFSET * n_columns + 1)
    weights[len(shorter) :] *= _LONGER_WEIGHT
    weights *= (1 - _UNIFORM_MASS) / np.bincount(row, weights)[row]
    matrix = sparse.csr_array((weights, (row, column)), shape=shape)
    return Similarity(matrix, floor=_UNIFORM_MASS / shape[1])._compact()


def _checked_shape(shape: tuple[int, int] | None, n_rows: int, n_columns: int) -> tuple[int, int]:
    if shape is None:
        return n_rows, n_columns
    sizes = list(shape) if is_group(shape) else []
    valid = len(sizes) == 2 and all(is_number(size, integer=True) for size in sizes)
    if not valid or sizes[0] < n_rows or sizes[1] < n_columns:
        raise ValueError(
            f"shape={shape!r} is not valid. Give the numbers of the two models' outputs, which are "
            f"at least ({n_rows}, {n_columns})."
        )
    return sizes[0], sizes[1]


def _longest_prefixes(tokens: dict[int, bytes], others: dict[int, bytes]) -> list[tuple[int, int]]:
    """Pair each token's id with the id of its longest prefix in `others`."""
    # SentencePiece uses a byte fallback only where it has no piece with that text.
    by_priority = sorted(others.items(), key=lambda item: (not isinstance(item[1], _Byte), item[0]))
    index = {text: token_id for token_id, text in by_priority}
    cased = any(text != _lower(text) for text in index if not isinstance(text, _Byte))
    pairs = []
    for token_id, text in tokens.items():
        text = text if cased else _lower(text)
        # WordPiece has no space before punctuation or at the start of a text.
        for spelling in (text, text.lstrip() if text[:1].isspace() else b" " + text):
            ends = (end for end in range(len(spelling), 0, -1) if spelling[:end] in index)
            if end := next(ends, 0):
                pairs.append((token_id, index[spelling[:end]]))
                break
    return pairs


def _lower(text: bytes) -> bytes:
    """Lower the case of all whole characters, in any script."""
    return text.decode(errors="surrogateescape").lower().encode(errors="surrogateescape")


def _tokens(name: str, vocabulary: _Vocabulary) -> tuple[dict[int, bytes], int]:
    """Return the bytes of each non-special token by id, and the vocabulary size."""
    special = set(getattr(vocabulary, "all_special_ids", ()))
    added = getattr(vocabulary, "added_tokens_decoder", {})
    special |= {token_id for token_id, token in added.items() if token.special}
    given = vocabulary.get_vocab() if hasattr(vocabulary, "get_vocab") else vocabulary
    check_ordered(name, given)
    tokens: dict[int, str | bytes] = {}
    if isinstance(given, Mapping):
        if all(map(is_number, given.values())):
            tokens = {token_id: token for token, token_id in given.items()}
    elif is_group(given):
        tokens = dict(enumerate(given))
    if not tokens or not all(
        is_number(token_id, integer=True) and token_id >= 0 and isinstance(token, str | bytes)
        for token_id, token in tokens.items()
    ):
        raise TypeError(
            f"{name}={vocabulary!r:.60} is not valid. Give a tokenizer, such as "
            "AutoTokenizer.from_pretrained(name), a dict from token to id, or a list of tokens."
        )
    decode = _decoder([token for token in tokens.values() if isinstance(token, str)])
    texts = {
        token_id: token if isinstance(token, bytes) else decode(token)
        for token_id, token in tokens.items()
        if token_id not in special
    }
    return texts, max(tokens) + 1


def _decoder(tokens: list[str]) -> Callable[[str], bytes]:
    """Return a function from token to bytes, chosen by the most common word-boundary marker."""
    counts = {mark: sum(t.startswith(mark) for t in tokens) for mark in ("Ġ", "▁", " ", "##")}
    mark = max(counts, key=counts.__getitem__) if any(counts.values()) else " "
    if mark == "Ġ":
        # Byte-level BPE writes a printable byte as itself, and the others as U+0100 and up.
        hidden = [b for b in range(256) if b == 32 or not chr(b).isprintable()]
        table = {256 + place: byte for place, byte in enumerate(hidden)}

        def decode(token: str) -> bytes:
            try:
                return token.translate(table).encode("latin-1")
            except UnicodeEncodeError:  # an added token, which is plain text
                return token.encode()

        return decode
    if mark == "▁":
        return lambda token: (
            _Byte.fromhex(byte[1])
            if (byte := _BYTE_TOKEN.fullmatch(token))
            else token.replace("▁", " ").encode()
        )
    if mark == "##":
        return lambda token: (
            token[2:]
            if token[:2] == "##" and token[2:3].isalnum()
            else " " * token[:1].isalnum() + token
        ).encode()
    return str.encode
