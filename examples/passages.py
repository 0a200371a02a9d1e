"""Reads the text that the examples fine-tune on."""

import textwrap

PASSAGE = 240  # characters


def read_passages(path, encoding, steps, batch_size):
    """As much of the text as `steps` can use, in passages of whole words, however its lines were broken."""
    try:
        text = path.read_text(encoding=encoding)
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"Cannot read {path} ({error}). Name its encoding: --encoding cp1252, or utf-16.") from None
    if "\0" in text:
        raise SystemExit(f"{path} is not plain text in {encoding}. If it is UTF-16, pass --encoding utf-16.")
    return passages_of(text, path, steps, batch_size)


def passages_of(text, name, steps, batch_size):
    text, per_step = " ".join(text.split()), batch_size * PASSAGE
    if len(text) < per_step:
        raise SystemExit(f"{name} is too short: it has {len(text)} characters of text, and one step takes {per_step}.")
    # A last scrap may be a single token, which has nothing to predict.
    return [passage for passage in textwrap.wrap(text[: steps * per_step], PASSAGE) if len(passage) > 20]
