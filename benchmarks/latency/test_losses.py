import pytest
import torch
import torch.nn.functional as F

import fastbdr
from benchmarks.latency.baselines import assert_same_gradient, make_backward_step
from benchmarks.latency.table import BenchmarkCase

pytestmark = pytest.mark.filterwarnings("ignore:.*bdr.step")

SAMPLE_COUNT = 60_000
BATCHES = [
    ((60_000, 10), "random"),
    ((16_000, 26), "real"),
    ((8192, 100), "random"),
    ((4096, 1000), "random"),
    ((512, 50_257), "random"),
]
LOSSES = {
    "tensor": fastbdr.cross_entropy,
    "libraries/torch": F.cross_entropy,
    "libraries/torch.compile": torch.compile(lambda x, y: F.cross_entropy(x, y), dynamic=False),
}
# For each case, the shape of the model's output and the view of it that the loss receives. The
# time includes the backward pass through the view.
LOGITS = [
    ("contiguous", (64, 10), lambda x: x),
    ("contiguous", (128, 100), lambda x: x),
    ("contiguous", (256, 1000), lambda x: x),
    ("transposed", (1000, 1024), lambda x: x.T),
    ("sliced", (1024, 1024), lambda x: x[:, :1000]),
    ("shifted tokens", (4, 65, 5003), lambda x: x[:, :-1].mT),
    ("shifted tokens", (32, 129, 9), lambda x: x[:, :-1].mT),
    ("pixels", (8, 21, 64, 64), lambda x: x),
    ("pixels", (2, 150, 128, 128), lambda x: x),
]

each_eager_implementation = pytest.mark.parametrize("implementation", ["tensor", "libraries/torch"])


@pytest.fixture
def compare_with_backward(run_benchmark, threads, implementation):
    """Time one of two losses with its backward pass, after checking that their gradients agree."""

    def compare(call, data, input, candidate, baseline):
        steps = {
            "tensor": make_backward_step(candidate, input),
            "libraries/torch": make_backward_step(baseline, input),
        }
        assert_same_gradient(*steps.values())
        case = BenchmarkCase(tuple(input.shape), data, threads)
        run_benchmark(f"{call} with backward", case, implementation, steps[implementation])

    return compare


def make_index(batch):
    return torch.randperm(SAMPLE_COUNT)[: len(batch)]


@pytest.mark.parametrize("implementation", LOSSES)
@pytest.mark.parametrize(("shape", "data"), BATCHES, ids=str)
class TestCrossEntropy:
    def test_forward(self, run_benchmark, make_batch, threads, shape, data, implementation):
        loss, (logits, target) = LOSSES[implementation], make_batch(shape, data)
        expected = F.cross_entropy(logits, target)
        torch.testing.assert_close(loss(logits, target), expected, rtol=1e-4, atol=0)
        case = BenchmarkCase(shape, data, threads)
        run_benchmark("cross_entropy", case, implementation, lambda: loss(logits, target))

    def test_with_backward(self, run_benchmark, make_batch, threads, shape, data, implementation):
        batch = make_batch(shape, data)
        step = make_backward_step(LOSSES[implementation], *batch)
        assert_same_gradient(step, make_backward_step(F.cross_entropy, *batch))
        case = BenchmarkCase(shape, data, threads)
        run_benchmark("cross_entropy with backward", case, implementation, step)


@each_eager_implementation
@pytest.mark.parametrize(("layout", "shape", "view"), LOGITS)
def test_recorded_cross_entropy(compare_with_backward, layout, shape, view):
    output = torch.randn(shape)
    logits = view(output)
    target, index = torch.randint(logits.shape[1], logits[:, 0].shape), make_index(logits)
    bdr = fastbdr.BDR(SAMPLE_COUNT)
    compare_with_backward(
        "bdr.cross_entropy",
        layout,
        output,
        lambda x: bdr.cross_entropy(view(x), target, index),
        lambda x: F.cross_entropy(view(x), target),
    )


@each_eager_implementation
@pytest.mark.parametrize("shape", [(64,), (64, 10), (128, 100), (4096, 1000)], ids=str)
def test_recorded_binary_cross_entropy(compare_with_backward, shape):
    logits, target = torch.randn(shape), torch.randint(2, shape).float()
    bdr, index = fastbdr.BDR(SAMPLE_COUNT), make_index(logits)
    compare_with_backward(
        "bdr.binary_cross_entropy_with_logits",
        "random",
        logits,
        lambda x: bdr.binary_cross_entropy_with_logits(x, target, index),
        lambda x: F.binary_cross_entropy_with_logits(x, target),
    )


@each_eager_implementation
@pytest.mark.parametrize("shape", [(64,), (8192,), (32, 128)], ids=str)
def test_record(compare_with_backward, shape):
    """The baseline stores each sample's mean loss and applies its weight."""
    losses, bdr = torch.rand(shape), fastbdr.BDR(SAMPLE_COUNT)
    index, stored, weights = make_index(losses), torch.zeros(SAMPLE_COUNT), torch.ones(SAMPLE_COUNT)
    weights = weights if len(shape) == 1 else weights[:, None]

    def record(x):
        stored[index] = x.detach() if x.ndim == 1 else x.detach().mean(1)
        return (x * weights[index]).mean()

    compare_with_backward("bdr.record", "random", losses, lambda x: bdr.record(x, index), record)


@each_eager_implementation
@pytest.mark.parametrize("shape", [(64, 10), (1024, 1000)], ids=str)
def test_nll_loss(compare_with_backward, shape):
    log_probs, target = torch.randn(shape).log_softmax(1), torch.randint(shape[1], shape[:1])
    compare_with_backward(
        "nll_loss",
        "random",
        log_probs,
        lambda x: fastbdr.nll_loss(x, target),
        lambda x: F.nll_loss(x, target),
    )
