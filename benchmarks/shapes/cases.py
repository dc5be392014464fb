"""Unusual inputs for each public call, each with a torch or numpy baseline."""

import subprocess
import sys
from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import RandomSampler

import fastbdr
from benchmarks.latency import baselines
from benchmarks.shapes import recording

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SIZES = (17, 1001, 100_003, 3_000_001)
CLASS_COUNTS = (2, 3, 17, 33, 129, 1001, 200_000)
LOGIT_COUNT = 1_000_000  # in a large batch


def generate_losses():
    def make(size):
        return torch.empty(size).exponential_()

    for size, dtype in product(SIZES, FLOATS):
        yield f"{size:,} {dtype}", make(size).to(dtype)
    for size in SIZES[1:3]:
        yield f"{size:,} torch.int64", (100 * make(size)).long()
        yield f"{size:,} strided", make(2 * size)[::2]
        yield f"{size:,} transposed", make((7, size // 7)).T
        yield f"{size:,} sorted", make(size).sort().values
        yield f"{size:,} constant", torch.ones(size)
        yield f"{size:,} a third NaN", make(size).where(torch.rand(size) > 1 / 3, torch.nan)
        yield f"{size:,} subnormal", make(size) * 1e-40


def bind_preprocessed(function, losses):
    """Bind a baseline to `losses`, including the preprocessing that these losses need."""
    library = torch if isinstance(losses, torch.Tensor) else np
    if losses.dtype == library.int64:
        return lambda: function(losses * 1.0)
    if library.isnan(losses).any():
        return lambda: function(losses[library.isfinite(losses)])
    return partial(function, losses) if losses.ndim == 1 else lambda: function(losses.ravel())


def filter_list(values):
    return baselines.filter_numpy(np.array(values))


def generate_threshold_cases():
    analyze = baselines.make_analyzer(from_logits=False, compiled=False)
    for name, losses in generate_losses():
        baseline = bind_preprocessed(baselines.filter_by_masking, losses)
        yield "filter, tensor", name, partial(fastbdr.filter, losses), baseline
        yield "analyze", name, partial(fastbdr.analyze, losses), bind_preprocessed(analyze, losses)
        if losses.dtype != torch.bfloat16:
            array = losses.numpy()
            baseline = bind_preprocessed(baselines.filter_numpy, array)
            yield "filter, ndarray", name, partial(fastbdr.filter, array), baseline
    for size in SIZES[:3]:
        values = torch.rand(size).tolist()
        functions = (partial(function, values) for function in (fastbdr.filter, filter_list))
        yield "filter, list", f"{size:,}", *functions


def generate_batches():
    """Yield a name, logits, and the loss's options."""
    for classes in CLASS_COUNTS:
        for rows in (1, 63, LOGIT_COUNT // classes):
            yield f"{rows:,}×{classes:,}", torch.randn(rows, classes), {}
    for classes in (10, 1001):
        shape = LOGIT_COUNT // classes, classes
        name, logits = "{:,}×{:,}".format(*shape), torch.randn(shape)
        for dtype in set(FLOATS) - {torch.float32}:
            yield f"{name} {dtype}", logits.to(dtype), {}
        yield f"{name} transposed", logits.T.contiguous().T, {}
        yield f"{name} sliced", F.pad(logits, (0, 3))[:, :classes], {}
        yield f"{name} subnormal probabilities", 30 * logits, {}
        yield f"{name} smoothed", logits, {"label_smoothing": 0.1}
        yield f"{name} weighted", logits, {"weight": torch.rand(classes)}
    yield "8×21×64×64", torch.randn(8, 21, 64, 64), {}
    yield "8×21×64×64 channels last", torch.randn(8, 64, 64, 21).movedim(3, 1), {}
    yield "64×1,001×3", torch.randn(64, 1001, 3), {}
    yield "4×5,003×63 tokens, transposed", torch.randn(4, 63, 5003).mT, {}
    yield "4×5,003×63 tokens, shifted", torch.randn(4, 64, 5003)[:, :-1].mT, {}


def generate_loss_cases():
    analyze = baselines.make_analyzer(from_logits=True, compiled=False)
    for name, logits, options in generate_batches():
        batch = logits, torch.randint(logits.shape[1], logits[:, 0].shape)
        for call in ("cross_entropy", "nll_loss")[: 1 if options or logits.dim() > 2 else 2]:
            functions = [partial(getattr(library, call), **options) for library in (fastbdr, F)]
            yield call, name, *(partial(function, *batch) for function in functions)
            steps = [baselines.make_backward_step(function, *batch) for function in functions]
            baselines.assert_same_gradient(*steps)
            yield f"{call} with backward", name, *steps
        if logits.dim() == 2 and not options:
            functions = (
                partial(function, *batch) for function in (fastbdr.analyze_logits, analyze)
            )
            yield "analyze_logits", name, *functions
    soft = torch.randn(64, 10), torch.rand(64, 10).softmax(1)
    functions = (partial(library.cross_entropy, *soft) for library in (fastbdr, F))
    yield "cross_entropy, through torch", "64×10 soft targets", *functions


def generate_training_cases():
    """The baselines store only each sample's loss and weight."""
    size = 1_000_000
    bdr, stored, weights = fastbdr.BDR(size), torch.zeros(size), torch.ones(size)

    def record(losses, index):
        stored[index] = losses.detach() if losses.dim() == 1 else losses.detach().mean(1)
        return (losses.movedim(0, -1) * weights[index]).mean()

    def cross_entropy(logits, target, index):
        return record(F.cross_entropy(logits, target, reduction="none"), index)

    for shape in [(63, 2), (63, 1001), (8191, 17), (7, 5003, 63)]:
        name, logits = recording.format_shape(shape), torch.randn(shape)
        target, index = (
            torch.randint(shape[1], logits[:, 0].shape),
            torch.randperm(size)[: shape[0]],
        )
        functions = bdr.cross_entropy, cross_entropy
        steps = [
            baselines.make_backward_step(function, logits, target, index) for function in functions
        ]
        baselines.assert_same_gradient(*steps)
        yield "bdr.cross_entropy with backward", name, *steps
        functions = bdr.observe, cross_entropy
        yield (
            "bdr.observe",
            name,
            *(partial(function, logits, target, index) for function in functions),
        )
        functions = bdr.record, record
        losses = torch.rand(target.shape)
        steps = [baselines.make_backward_step(function, losses, index) for function in functions]
        baselines.assert_same_gradient(*steps)
        yield "bdr.record with backward", recording.format_shape(target.shape), *steps
    for size in (1001, 1_000_000):
        bdr = fastbdr.BDR(size)
        yield "bdr.indices", f"{size:,}", bdr.indices, partial(torch.randperm, size)
        samplers = bdr.sampler, RandomSampler(range(size))
        yield "bdr.sampler", f"{size:,}", *(partial(max, sampler) for sampler in samplers)


def generate_audit_cases():
    """The baseline is cleanlab's function of the same name."""
    from cleanlab.filter import find_label_issues

    for shape in [(101, 2), (1001, 7), (3001, 301), (100_003, 3)]:
        true_labels = torch.arange(shape[0]) % shape[1]
        probs = (torch.randn(shape) + 5 * F.one_hot(true_labels)).softmax(1).numpy()
        labels = true_labels.where(torch.rand(shape[0]) > 0.1, true_labels.roll(1)).numpy()
        functions = fastbdr.find_label_issues, partial(find_label_issues, n_jobs=1)
        calls = (partial(function, labels, probs) for function in functions)
        yield "find_label_issues", recording.format_shape(shape), *calls


def generate_startup_cases():
    """The baseline is the import of numpy."""

    def bind_python(*arguments):
        return partial(
            subprocess.run, [sys.executable, *arguments], capture_output=True, check=True
        )

    numpy = bind_python("-c", "import numpy")
    yield "start", "import fastbdr", bind_python("-c", "import fastbdr"), numpy
    yield "start", "fastbdr --help", bind_python("-m", "fastbdr", "--help"), numpy


GROUPS = {
    "threshold": generate_threshold_cases,
    "losses": generate_loss_cases,
    "training": generate_training_cases,
    "binary": recording.generate_binary_cases,
    "positions": recording.generate_position_cases,
    "linear": recording.generate_linear_cases,
    "audit": generate_audit_cases,
    "startup": generate_startup_cases,
}
