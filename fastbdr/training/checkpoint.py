"""The stored form of a BDR: plain values and CPU tensors, as `weights_only=True` requires.

A state dict is `{"format": FORMAT, "payload": (contents, checksum)}`, and `_build_schema` declares
the contents. torch.distributed.checkpoint stores a tuple as one object. So its keys never change,
and it cannot mix the entries of ranks that differ between two steps.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from fastbdr.ops.position_table import ENTRY_SIZE, get_histogram_size
from fastbdr.policies import Policy
from fastbdr.policies.positions import PositionState
from fastbdr.training.history import StepSummary
from fastbdr.training.migrations import migrate_format_1
from fastbdr.training.position_store import MAX_TAG_CLASS_COUNT
from fastbdr.training.sample_ids import SampleIds

# After a release, a change to the schema needs a new number and a function in migrations.py.
FORMAT = 2

_MAX_CLASS = 2**30 - 1


@dataclass(frozen=True)
class _TensorSpec:
    """None in `shape` matches any length. `bounds` are inclusive, and exclude NaN."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]
    bounds: tuple[float, float] | None = None


@dataclass(frozen=True)
class _Optional:
    spec: Any


def _build_schema(sample_count: int, tag_class_count: int, policy: Policy) -> dict[str, Any]:
    """Return the schema: a dict or list mirrors the value, and a range bounds an int."""
    count, shape = range(2**63), (sample_count,)
    mask, values = _TensorSpec(torch.bool, shape), _TensorSpec(torch.float32, shape)
    labels = _TensorSpec(torch.int32, shape, (-1, _MAX_CLASS))
    indices = _TensorSpec(torch.int64, (None,), (0, sample_count - 1))
    summary: dict[str, Any] = {field.name: field.type for field in fields(StepSummary)} | {
        "histogram": _TensorSpec(torch.int64, (None,)),
        "bin_edges": _TensorSpec(torch.float64, (None,)),
        "histogram_by_status": _TensorSpec(torch.int64, (3, None)),
    }
    policy_state = {
        name: _TensorSpec(value.dtype, tuple(value.shape))
        for name, value in policy.create_state(sample_count).items()
    }
    counters = _TensorSpec(torch.int64, (2, get_histogram_size(tag_class_count)), (0, math.inf))
    position_store = {
        "entries": _TensorSpec(torch.int32, (sample_count, ENTRY_SIZE)),
        "class_count": range(MAX_TAG_CLASS_COUNT + 1),
        "counters": counters if tag_class_count else type(None),
    }
    position_state = {
        name: _TensorSpec(value.dtype, value.shape) if isinstance(value, Tensor) else type(value)
        for name, value in PositionState.create(sample_count, tag_class_count)._asdict().items()
    }
    return {
        "sample_count": int,
        "ids_digest": _Optional(str),
        "rank": count,
        "world_size": count,
        "step_seconds": float,
        "store": {
            "row_stats": {
                "loss": values,
                "margin": values,
                "top2_gap": values,
                "given_label": labels,
                "top_other_class": labels,
            },
            "flags": _TensorSpec(torch.uint8, shape, (0, 7)),
            "keep_mask": mask,
            "positions": _Optional(position_store),
            "batch_count": count,
            "max_batch_size": count,
        },
        "overrides": {
            "values": _TensorSpec(torch.int8, shape, (-2, 2)),
            "max_removed_count": count,
        },
        "policy": {
            "name": str,
            "state": policy_state,
            "batch_count": count,
            "batch_count_at_update": count,
            "positions": _Optional(position_state),
        },
        "importance_sampler": _Optional({"learned_mask": mask}),
        "sampler": {
            "seed": range(2**64),
            "epoch": int,
            "epoch_mask": _Optional(mask),
            "base_indices": _Optional(indices),
            "completed": indices,
            "offset": count,
        },
        "history": [summary],
    }


def pack_state(contents: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict that holds a copy of `contents`."""
    contents = _copy_to_cpu(contents)
    return {"format": FORMAT, "payload": (contents, _compute_checksum(contents))}


def unpack_state(
    state: Mapping[str, Any], sample_count: int, policy: Policy, ids: SampleIds | None
) -> dict[str, Any]:
    """Return a validated copy of the contents of `state`, in the current format.

    Raises:
        ValueError: The state is damaged, has a newer format, or belongs to another run.
    """
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise ValueError("state must be the result of bdr.state_dict(), but it has no format")
    if not 1 <= state["format"] <= FORMAT:
        raise ValueError(
            f"state must have a format from 1 to {FORMAT}, got {state['format']}: upgrade fastbdr"
        )
    try:
        contents: dict[str, Any]
        if state["format"] == 1:
            contents = migrate_format_1(_copy_to_cpu(state))
        else:
            contents, checksum = _copy_to_cpu(state["payload"])
            if checksum != _compute_checksum(contents):
                raise ValueError("its checksum does not match")
        mismatch = _find_mismatch(contents, sample_count, policy, ids)
        if mismatch is None:
            positions = contents["store"]["positions"]
            class_count = min(positions["class_count"], MAX_TAG_CLASS_COUNT) if positions else 0
            _validate(contents, _build_schema(sample_count, class_count, policy), "contents")
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the state is damaged: {reason}") from error
    if mismatch is not None:
        raise ValueError(mismatch)
    return contents


def _find_mismatch(
    contents: Mapping[str, Any], sample_count: int, policy: Policy, ids: SampleIds | None
) -> str | None:
    if contents["sample_count"] != sample_count:
        return f"state must have {sample_count} samples, got {contents['sample_count']}"
    if ids is not None and contents["ids_digest"] not in (None, ids.digest):
        return "state must have the same samples in the same order, but its ids differ"
    expected_name, name = type(policy).__name__, contents["policy"]["name"]
    if name != expected_name:
        return f"state must have the policy {expected_name}, got {name}"
    return None


def _validate(value: Any, spec: Any, path: str) -> None:
    match spec:
        case _Optional():
            if value is not None:
                _validate(value, spec.spec, path)
        case dict():
            if value.keys() != spec.keys():
                raise ValueError(f"{path} must have the keys {list(spec)}, got {list(value)}")
            for key, entry_spec in spec.items():
                _validate(value[key], entry_spec, f"{path}.{key}")
        case list():
            for position, entry in enumerate(value):
                _validate(entry, spec[0], f"{path}[{position}]")
        case range():
            if not isinstance(value, int) or value not in spec:
                raise ValueError(f"{path} must be an integer in {spec}, got {value!r}")
        case _TensorSpec():
            _validate_tensor(value, spec, path)
        case _ if not isinstance(value, spec):
            raise TypeError(f"{path} must be of type {spec.__name__}, got {type(value).__name__}")


def _validate_tensor(value: Any, spec: _TensorSpec, path: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{path} must be a tensor, got {type(value).__name__}")
    has_shape = value.dim() == len(spec.shape) and all(
        expected in (None, actual) for expected, actual in zip(spec.shape, value.shape, strict=True)
    )
    if value.dtype != spec.dtype or not has_shape:
        raise ValueError(
            f"{path} must be {spec.dtype} {list(spec.shape)}, got {value.dtype} {list(value.shape)}"
        )
    if spec.bounds is not None and value.numel():
        low, high = (extreme.item() for extreme in value.aminmax())
        if math.isnan(low) or low < spec.bounds[0] or high > spec.bounds[1]:
            raise ValueError(f"{path} must lie in {list(spec.bounds)}, got [{low}, {high}]")


def _copy_to_cpu(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy_to_cpu(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_copy_to_cpu(entry) for entry in value]
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return value


def _compute_checksum(value: Any, checksum: int = 0) -> int:
    """Return the CRC-32 of the leaves of a result of `_copy_to_cpu`, in the order of the keys."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        for entry in value:
            checksum = _compute_checksum(entry, checksum)
        return checksum
    data = value.numpy().data if isinstance(value, Tensor) else repr(value).encode()
    return zlib.crc32(data, checksum)
