"""A kernel between the tokens of two tokenizers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from skens._utils._checks import is_number
from skens.costs._matrices import Similarity
from skens.costs._names import check_ordered, is_group

_SPREAD = 1e-4  # of a token's mass goes to all targets evenly, so that none is ruled out
_RANK_OFFSET = 0.02  # of the vocabulary: the first tokens are single bytes, not the most frequent
_LONGER = 0.1  # the share of a longer token, against that of the token itself at the same rank
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def from_vocabularies(
    source: Any, target: Any, *, shape: tuple[int, int] | None = None
) -> Similarity:
    """Carry a language model's next token into the vocabulary of another tokenizer, by prefix.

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
    shares = 1 / (column + _RANK_OFFSET * n_columns + 1)
    shares[len(shorter) :] *= _LONGER
    shares *= (1 - _SPREAD) / np.bincount(row, shares)[row]
    matrix = sparse.csr_array((shares, (row, column)), shape=shape)
    return Similarity(matrix, floor=_SPREAD / shape[1])._compact()


def _checked_shape(shape: Any, n_rows: int, n_columns: int) -> tuple[int, int]:
    if shape is None:
        return n_rows, n_columns
    sizes = list(shape) if is_group(shape) else []
    whole = len(sizes) == 2 and all(is_number(size, integer=True) for size in sizes)
    if not whole or sizes[0] < n_rows or sizes[1] < n_columns:
        raise ValueError(
            f"shape={shape!r} is not valid. Give the numbers of the two models' outputs, which are "
            f"at least ({n_rows}, {n_columns})."
        )
    return sizes[0], sizes[1]


def _longest_prefixes(tokens: dict[int, bytes], others: dict[int, bytes]) -> list[tuple[int, int]]:
    """Pairs of a token's id and that of the longest of `others` that it starts with."""
    # Of two ids with one text, the first is SentencePiece's fallback byte, which is seldom used.
    index = {text: at for at, text in sorted(others.items())}
    cased = any(text != text.lower() for text in index)
    pairs = []
    for at, text in tokens.items():
        text = text if cased else text.lower()
        # WordPiece has no space before a mark, and none to start a text with.
        for spelling in (text, text.lstrip() if text[:1].isspace() else b" " + text):
            ends = (end for end in range(len(spelling), 0, -1) if spelling[:end] in index)
            if end := next(ends, 0):
                pairs.append((at, index[spelling[:end]]))
                break
    return pairs


def _tokens(name: str, vocabulary: Any) -> tuple[dict[int, bytes], int]:
    """The bytes of text that each ordinary id stands for, and the number of all ids."""
    special = set(getattr(vocabulary, "all_special_ids", ()))
    given = vocabulary.get_vocab() if hasattr(vocabulary, "get_vocab") else vocabulary
    check_ordered(name, given)
    tokens: dict[Any, Any] = {}
    if isinstance(given, Mapping):
        tokens = (
            {at: token for token, at in given.items()}
            if all(map(is_number, given.values()))
            else {}
        )
    elif is_group(given):
        tokens = dict(enumerate(given))
    if not tokens or not all(
        is_number(at, integer=True) and at >= 0 and isinstance(token, str | bytes)
        for at, token in tokens.items()
    ):
        raise TypeError(
            f"{name}={vocabulary!r:.60} is not valid. Give a tokenizer, such as "
            "AutoTokenizer.from_pretrained(name), a dict from token to id, or a list of tokens."
        )
    decode = _decoder([token for token in tokens.values() if isinstance(token, str)])
    texts = {
        at: token if isinstance(token, bytes) else decode(token)
        for at, token in tokens.items()
        if at not in special
    }
    return texts, max(tokens) + 1


def _decoder(tokens: list[str]) -> Any:
    """What turns a token into its bytes, judged by the mark that most tokens start with."""
    counts = {mark: sum(t.startswith(mark) for t in tokens) for mark in ("Ġ", "▁", " ", "##")}
    mark = max(counts, key=counts.__getitem__) if any(counts.values()) else " "
    if mark == "Ġ":
        # Byte-level BPE spells a byte as itself if it prints, and else by a letter from U+0100 on.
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
            bytes.fromhex(byte[1])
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
