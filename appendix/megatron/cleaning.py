"""Cleaning and de-duplicating documents in any script."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

# Control codes, soft hyphens, zero-width spaces. Joiners stay: Persian and Hindi spell with them.
INVISIBLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\xad\u200b\ufeff]")
SHORTEST = 20  # characters


def clean(text: str) -> str:
    """NFC, so that a letter with an accent has one spelling, and so one token."""
    text = unicodedata.normalize("NFC", INVISIBLE.sub("", text))
    text = "\n".join(line.rstrip() for line in text.split("\n"))
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def only(kinds: str, text: str) -> str:
    """Keep the characters of some Unicode categories: L for letters, M for marks, N for numbers.

    str.isalpha would not do, because it leaves out marks, such as the vowels of Hindi and Thai.
    """
    return "".join(c for c in text if unicodedata.category(c)[0] in kinds)


def worth_keeping(
    documents: Iterable[tuple[str, str]], counts: Counter[str]
) -> Iterator[tuple[str, str]]:
    """Clean (split, text) pairs. A copy that differs only in case, spaces or punctuation is
    dropped, from either split: held-out text that was trained on would flatter the model."""
    seen = set()
    for split, raw in documents:
        text = clean(raw)
        key = hashlib.blake2b(only("LMN", text).casefold().encode(), digest_size=16).digest()
        if len(text) < SHORTEST:
            counts["too short"] += 1
        elif "\ufffd" in text or len(only("LM", text)) < len("".join(text.split())) / 2:
            counts["garbled, or mostly not letters"] += 1
        elif key in seen:
            counts["duplicates"] += 1
        else:
            seen.add(key)
            counts[split] += 1
            yield split, text
