"""What the page shows of a sample: its image, its text, or its row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from fastbdr.report.thumbnails import encode_thumbnail

_MAX_DEPTH = 3
_MAX_VECTOR_LENGTH = 64  # a longer vector is an embedding or a token sequence, not a table row
_MAX_COLUMNS = 200
_MIN_TEXT_LENGTH = 24  # a column with a longer cell is laid out as wrapping text


@dataclass(frozen=True)
class SampleView:
    """One sample as the page shows it."""

    name: object  # its id or index
    given: int
    alternative: int  # the suggested or predicted class
    caption: str
    image_url: str | None
    fields: dict[str, str]


@dataclass(frozen=True)
class Gallery:
    """Samples that are shown together: as a table if `columns` is not empty, else as cards."""

    samples: Sequence[SampleView]
    columns: dict[str, bool]  # by name, whether the column holds running text


def preview_sample(sample: object) -> tuple[str | None, dict[str, str]]:
    """Return the data URL of the sample's thumbnail, if any, and its fields as text by name."""
    image_url = encode_thumbnail(sample)
    fields = list(_find_fields(sample, "", _MAX_DEPTH))[:_MAX_COLUMNS]
    if image_url:  # beside an image there is room only for a caption
        fields = [(name, value) for name, value in fields if isinstance(value, str)]
    return image_url, {name or "text": _format_value(value) for name, value in fields}


def build_gallery(samples: Sequence[SampleView]) -> Gallery:
    """Lay `samples` out as cards if any has an image, and otherwise as a table of their fields."""
    columns: dict[str, bool] = {}
    if not any(sample.image_url for sample in samples):
        for sample in samples:
            for name, text in sample.fields.items():
                columns[name] = columns.get(name, False) or len(text) > _MIN_TEXT_LENGTH
    return Gallery(samples, columns)


def _find_fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, object]]:
    """Yield (column name, scalar) for each part of `value` that reads well as text."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        for key, item in value.items() if depth else ():
            yield from _find_fields(item, f"{name} {key}".lstrip(), depth - 1)
    elif isinstance(value, str):
        yield name, value
    elif _is_vector(value):
        # Under a key, a vector is a model input such as input_ids.
        if not name and len(value) <= _MAX_VECTOR_LENGTH:
            items = value.tolist() if hasattr(value, "tolist") else value
            yield from ((f"x{position}", item) for position, item in enumerate(items))
    elif isinstance(value, tuple | list):
        # The unnamed scalars of (input, label) are left out.
        for position, item in enumerate(value[:_MAX_VECTOR_LENGTH] if depth else ()):
            if isinstance(item, str | Mapping) or position == 0:
                item_name = f"{name or 'text'} {position + 1}" if position else name
                yield from _find_fields(item, item_name, depth - 1)
    elif name and not (getattr(value, "ndim", 0) or _is_binary(value)):
        yield name, value.item() if hasattr(value, "item") else value


def _is_vector(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, Number) for item in value)
    return getattr(value, "ndim", 0) == 1


def _is_binary(value: object) -> bool:
    return isinstance(value, bytes) or hasattr(value, "getbands")


def _format_value(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.7g}" if value == value else ""
    return "" if value is None else str(value).strip()
