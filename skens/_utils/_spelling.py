"""Find labels that differ only in case, spaces or Unicode form."""

from __future__ import annotations

import unicodedata
from collections.abc import Hashable, Iterable

_MAX_CASELESS_LABELS = 100  # more may be a vocabulary, with words in both cases


def loose(label: Hashable) -> str:
    """A label without its case, spaces, invisible characters and Unicode form."""
    text = unicodedata.normalize("NFKC", str(label)).casefold()
    return "".join(c for c in text if not c.isspace() and unicodedata.category(c) != "Cf")


def alike(labels: Iterable[Hashable]) -> str:
    """A sentence on two of these labels that are probably one, or "".

    Single letters keep their case. In a large set only the Unicode form and outer spaces are
    ignored, and not even the spaces if many labels have them, as a tokenizer's do.
    """
    texts = list(dict.fromkeys(label for label in labels if isinstance(label, str)))
    is_small = len(texts) <= _MAX_CASELESS_LABELS
    if not is_small and sum(text != text.strip() for text in texts) > len(texts) / 20:
        return ""
    seen: dict[str, str] = {}
    for text in texts:
        word = unicodedata.normalize("NFC", text).strip()
        if (first := seen.setdefault(loose(word) if is_small and word[1:] else word, text)) != text:
            return difference(first, text)
    return ""


def difference(first: Hashable, second: Hashable) -> str:
    """The sentence for two labels with the same `loose` form."""
    texts = str(first), str(second)
    if "".join(texts[0].lower().split()) == "".join(texts[1].lower().split()):
        return f"{texts[0]!r} and {texts[1]!r} differ only in case or spaces."
    return f"{texts[0]!a} and {texts[1]!a} differ only in Unicode form."
