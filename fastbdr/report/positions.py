"""Shows the most suspect tokens in their text, and the most suspect pixels on their image."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from fastbdr.report.contents import PositionIssues, ReportData
from fastbdr.report.thumbnails import encode_thumbnail

MAX_POSITIONS = 160  # more than are shown, since one image has several
_MAX_ENTRIES = 30
_CONTEXT_LENGTH = 20  # tokens on each side


class TokenView(NamedTuple):
    """One token between its neighbours. All three texts are empty if the sample is unknown."""

    name: object
    issue: Any
    before: str = ""
    token: str = ""
    after: str = ""


class ImageView(NamedTuple):
    """One image with its worst issue, and its suspect pixels as (left, top) in percent."""

    name: object
    issue: Any
    image_url: str | None
    markers: list[tuple[float, float]]


def build_position_views(data: ReportData) -> dict[str, Any] | None:
    """Return the variables of positions.html, or None if the run had no positions."""
    positions, ids = data.positions, data.issues.ids
    if positions is None or not positions.issues:
        return None
    tokens: list[TokenView] = []
    images: dict[int, ImageView] = {}
    for issue in positions.issues:
        name = issue.index if ids is None else ids[issue.index]
        if isinstance(issue.position, int):
            if len(tokens) < _MAX_ENTRIES:
                context = _get_context(data.get_sample(issue.index), issue, positions)
                tokens.append(TokenView(name, issue, *context))
            continue
        if issue.index not in images and len(images) < _MAX_ENTRIES:
            image_url = encode_thumbnail(data.get_sample(issue.index))
            images[issue.index] = ImageView(name, issue, image_url, [])
        if issue.index in images:
            (row, column), (height, width) = issue.position[-2:], positions.shapes[issue.index][-2:]
            marker = round(100 * (column + 0.5) / width, 1), round(100 * (row + 0.5) / height, 1)
            images[issue.index].markers.append(marker)
    decode = positions.tokenizer.decode if positions.is_generative and positions.tokenizer else None
    return {"tokens": tokens, "images": list(images.values()), "decode": decode}


def _get_context(sample: object, issue: Any, positions: PositionIssues) -> tuple[str, ...]:
    """Return the text before the token, the token and the text after it, or nothing."""
    sequences = _find_sequences(sample)
    candidates = [(sequence, issue.position) for sequence in sequences]
    if positions.is_generative:
        # The target is the input shifted by one, or a sequence of its own.
        shifted = [(sequence, issue.position + 1) for sequence in sequences]
        candidates = [
            (sequence, index)
            for sequence, index in shifted + candidates
            if sequence[index : index + 1] == [issue.label]
        ]
    if not candidates or candidates[0][1] >= len(candidates[0][0]):
        return ()
    sequence, index = candidates[0]
    start = max(index - _CONTEXT_LENGTH, 0)
    # Tokens are decoded in context, since one can be a part of a word, or even of a character.
    before, through, text = (
        _decode(sequence[start:end], positions.tokenizer)
        for end in (index, index + 1, index + 1 + _CONTEXT_LENGTH)
    )
    begin, end = (_count_common_characters(prefix, text) for prefix in (before, through))
    end += end < len(through)  # The token ends within this character.
    token = text[begin:end].lstrip() or text[begin:end]
    return text[: end - len(token)], token, text[end:]


def _count_common_characters(prefix: str, text: str) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, prefix, text)))


def _find_sequences(sample: Any) -> list[list[Any]]:
    """Return the sample's lists of token ids or words, those that the model reads first."""
    if isinstance(sample, Mapping):
        values: list[Any] = [sample.get(key) for key in ("input_ids", "tokens", "labels")]
    else:
        values = [*sample[:1], sample] if isinstance(sample, tuple | list) else [sample]
    values = [value.tolist() if getattr(value, "ndim", 0) == 1 else value for value in values]
    return [
        value
        for value in values
        if isinstance(value, list) and all(isinstance(item, str | int) for item in value)
    ]


def _decode(tokens: Sequence[Any], tokenizer: Any) -> str:
    if tokenizer is None or any(isinstance(token, str) for token in tokens):
        return " ".join(map(str, tokens))
    return str(tokenizer.decode([token for token in tokens if token >= 0]))
