"""No invalid argument or corrupt pickle may crash the process. Also run under ASan."""

import contextlib
import pickle
from io import BytesIO

import numpy as np
import pytest

from fastbdr import ClusterTreeClassifier, _native
from fastbdr.estimators import serialization

INVALID_NUMBERS = [
    0,
    1,
    -1,
    2,
    17,
    2**31 - 1,
    -(2**31),
    2**70,
    1e-40,
    1e14,
    -1e14,
    3e38,
    np.inf,
    np.nan,
]
INVALID_OBJECTS = [None, "text", b"bytes", (), [[]], {}, np.array(3), np.array([None]), np.eye(3)]
METHOD_NAMES = ["find_neighbors", "predict", "count_distances", "predict_proba"]
SEARCH_PARAMETERS = {
    "coarse_probe_radius_factor": 0.5,
    "probe_radius_factor": 0.5,
    "rerank_ratio": 1.1,
    "early_exit_ratio": 1.5,
    "radius_check_ratio": 4.0,
    "exact_fallback": True,
}
PROJECTION_KEYS = ["mean", "scale", "components", "metric"]
INPUT_KEYS = ["samples", "labels", "held_out_ids"]
ASSIGNMENT_KEYS = ["cluster_ids", "coarse_cluster_ids"]


def choose_item(rng, choices):
    return choices[rng.integers(len(choices))]


def overwrite_entries(array, rng):
    mutated = array.copy()
    indices = rng.integers(array.size, size=choose_item(rng, [1, 3, array.size]))
    mutated.flat[indices] = np.array(choose_item(rng, INVALID_NUMBERS), float).astype(array.dtype)
    return mutated


ARRAY_MUTATIONS = [
    *[overwrite_entries] * 5,
    lambda array, rng: array[: rng.integers(len(array))],
    lambda array, rng: array[..., :-1].copy(),
    lambda array, rng: array[::-1],
    lambda array, rng: array.T,
    lambda array, rng: array[None],
    lambda array, rng: np.concatenate([array, array]),
    lambda array, rng: rng.permutation(array),
    lambda array, rng: array.astype(choose_item(rng, ["u1", "i4", "i8", "f2", "f4", "f8", ">f4"])),
    lambda array, rng: np.frombuffer(rng.bytes(array.nbytes), array.dtype).reshape(array.shape),
    lambda array, rng: np.ndarray(array.shape, array.dtype, b"?" + array.tobytes(), offset=1),
]


def mutate_argument(value, rng):
    """Return a replacement for `value`, usually a similar one."""
    if rng.random() < 0.1:
        return choose_item(rng, INVALID_OBJECTS)
    if isinstance(value, tuple) and value:
        position = rng.integers(len(value))
        return (*value[:position], mutate_argument(value[position], rng), *value[position + 1 :])
    if isinstance(value, np.ndarray) and value.size and value.ndim and value.dtype != object:
        with np.errstate(all="ignore"):
            return choose_item(rng, ARRAY_MUTATIONS)(value, rng)
    return choose_item(rng, INVALID_NUMBERS)


def try_call(call, *args, **kwargs):
    """Return the result, or None if the arguments are rejected."""
    with contextlib.suppress(TypeError, ValueError):
        return call(*args, **kwargs)


@pytest.fixture(scope="module", params=[(6, "euclidean"), (200, "cosine")], ids=str)
def tree_and_queries(request, make_blobs):
    dimensions, metric = request.param
    x, y, queries, _ = make_blobs(1100, dimensions, query_count=4)
    return ClusterTreeClassifier(metric=metric).fit(x, y), queries


def call_with_mutation(function, arguments, rng):
    """Call `function` with one of its keyword `arguments` mutated."""
    name = choose_item(rng, list(arguments))
    return try_call(function, **arguments | {name: mutate_argument(arguments[name], rng)})


def test_search_with_invalid_arguments(tree_and_queries):
    model, queries = tree_and_queries
    rng, index, result_count = np.random.default_rng(0), model._index.native, 0
    for _ in range(1500):
        parameters = call_with_mutation(_native.make_search_parameters, SEARCH_PARAMETERS, rng)
        arguments = queries, 3, parameters
        if rng.random() < 0.6:
            arguments = mutate_argument(arguments, rng)
        if isinstance(arguments, tuple):
            method_name = choose_item(rng, METHOD_NAMES)
            result = try_call(getattr(index, method_name), *arguments)
            if method_name == "find_neighbors" and result is not None:
                result_count += 1
                assert ((result[1] >= 0) & (result[1] < 1100)).all()
    sample_ids = np.arange(3, dtype=np.int32)
    parameters = _native.make_search_parameters(**SEARCH_PARAMETERS)
    for _ in range(200):
        try_call(index.select_unique_samples, mutate_argument(sample_ids, rng))
        try_call(index.predict_leave_one_out, mutate_argument(sample_ids, rng), 3, parameters)
        try_call(index.predict_leave_one_out, sample_ids, mutate_argument(3, rng), parameters)
        try_call(index.measure_required_parameters, mutate_argument(sample_ids, rng), 3)
        try_call(index.measure_required_parameters, sample_ids, mutate_argument(3, rng))
    assert result_count > 100


def test_build_with_invalid_arguments(tree_and_queries):
    model, queries = tree_and_queries
    valid_arrays, rng, build_count = model._index.get_arrays(), np.random.default_rng(1), 0
    for _ in range(400):
        name = choose_item(rng, [*PROJECTION_KEYS, *INPUT_KEYS, *ASSIGNMENT_KEYS])
        arrays = valid_arrays | {name: mutate_argument(valid_arrays[name], rng)}
        projection, inputs, assignments = (
            {key: arrays[key] for key in keys}
            for keys in (PROJECTION_KEYS, INPUT_KEYS, ASSIGNMENT_KEYS)
        )
        inputs["projection"] = try_call(_native.make_projection, **projection)
        try_call(_native.train_ivf_clusters, **inputs)
        if index := try_call(_native.build_ivf_index, **inputs, **assignments):
            build_count += 1
            for parameters in (None, _native.make_search_parameters(**SEARCH_PARAMETERS)):
                try_call(getattr(index, choose_item(rng, METHOD_NAMES)), queries, 3, parameters)
    assert 20 < build_count < 300


@pytest.mark.parametrize("cls", [_native.IVFIndex, _native.Projection, _native.SearchParameters])
def test_native_classes_cannot_be_instantiated(cls):
    for instantiate in (cls, lambda: cls.__new__(cls)):
        with pytest.raises(TypeError):
            instantiate()


@pytest.mark.parametrize("invalid_self", [None, 3])
def test_native_method_with_invalid_self_raises_type_error(invalid_self):
    with pytest.raises(TypeError):
        _native.IVFIndex.get_labels(invalid_self)


def test_search_with_overwritten_samples(make_blobs):
    x, y, queries, _ = make_blobs(1100, 6)
    model = ClusterTreeClassifier().fit(x, y)
    model._index.samples.flags.writeable = True
    model._index.samples[::2] = np.nan
    for effort in (1, "exact"):
        indices = model.set_params(effort=effort).kneighbors(queries, 30)[1]
        assert ((indices >= 0) & (indices < 1100)).all()


def test_load_mutated_arrays_with_valid_checksum(tree_and_queries):
    model, queries = tree_and_queries
    rng, state, load_count = np.random.default_rng(2), model.__getstate__(), 0
    for _ in range(400):
        files = dict(state["index"])
        name, file = choose_item(rng, sorted(files)), BytesIO()
        np.save(file, mutate_argument(np.load(BytesIO(files.pop(name))), rng))
        if rng.random() < 0.95:
            files[name] = file.getvalue()[: choose_item(rng, [None] * 20 + [0, 20, -1])]
        digest, restored = (
            serialization.compute_checksum(state["attributes"], files),
            ClusterTreeClassifier(),
        )
        try:
            restored.__setstate__(state | {"index": files, "sha256": digest})
        except pickle.UnpicklingError:
            continue
        load_count += 1
        for effort in (1, "exact"):
            try_call(restored.set_params(effort=effort).predict_proba, queries)
            try_call(restored.kneighbors, queries)
    assert 20 < load_count < 300


def test_corrupt_pickle_raises_unpickling_error(make_blobs):
    x, y, queries, _ = make_blobs(30, 3)
    model, rng = ClusterTreeClassifier().fit(x, y), np.random.default_rng(3)
    stored, expected = pickle.dumps(model), model.predict_proba(queries)
    payloads = model.__getstate__()["index"].values()
    for file in payloads:
        for position in stored.index(file) + rng.integers(len(file), size=30):
            corrupt = bytearray(stored)
            corrupt[position] ^= 1 << rng.integers(8)
            with pytest.raises(pickle.UnpicklingError, match="truncated or altered"):
                pickle.loads(corrupt)
    for length in range(0, len(stored), 7):
        with pytest.raises((pickle.UnpicklingError, EOFError)):
            pickle.loads(stored[:length])
    np.testing.assert_array_equal(pickle.loads(stored).predict_proba(queries), expected)
