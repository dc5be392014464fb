"""Time, peak memory and error of the fused linear loss: forward and backward, beside its peers.

python -m benchmarks.tokens.linear [--device cuda] [--dtype float32] [--shape ROWS FEATURES CLASSES]

On a GPU it includes Liger Kernel and Cut Cross-Entropy if they are installed.
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from time import perf_counter

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import fastbdr

DEFAULT_SHAPES = {"cpu": (4096, 1024, 8192), "cuda": (8192, 4096, 128_256)}
SEQUENCE_COUNT = 8

type LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


def measure_peak_bytes(run: Callable[[], object], device: str) -> int:
    """Return the peak of torch's allocations during `run`, above their level before it."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def measure_seconds(run: Callable[[], object], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = perf_counter()
    run()
    synchronize()
    return perf_counter() - start


def collect_implementations(device: str) -> dict[str, LossFunction]:
    bdr, index = fastbdr.BDR(100_000), torch.arange(SEQUENCE_COUNT, device=device)

    def record_loss(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        input, target = (rows.unflatten(0, (SEQUENCE_COUNT, -1)) for rows in (input, target))
        return bdr.linear_cross_entropy(input, weight, target, index)

    implementations: dict[str, LossFunction] = {
        "bdr.linear_cross_entropy": record_loss,
        "torch, whole logits": lambda input, weight, y: F.cross_entropy(input @ weight.T, y),
    }
    if hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        implementations["torch, chunked"] = partial(F.linear_cross_entropy, options=options)
    if device != "cpu" and find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        implementations["Liger Kernel"] = liger_fused_linear_cross_entropy
        # These chunks are about as long as ours at the default shape.
        implementations["Liger Kernel, long chunks"] = partial(
            liger_fused_linear_cross_entropy, chunk_mem_const=4
        )
    if device != "cpu" and find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        implementations["Cut Cross-Entropy"] = linear_cross_entropy
    return implementations


def compute_gradients(function: LossFunction, *arguments: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(function(*arguments), arguments[:2])


def compute_exact_gradients(input: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
    """Return the gradients of the mean loss in float64, computed in chunks of rows."""
    operands = [operand.detach().double().requires_grad_() for operand in (input, weight)]
    for rows in (target >= 0).nonzero()[:, 0].split(512):
        loss = F.cross_entropy(operands[0][rows] @ operands[1].T, target[rows], reduction="sum")
        (loss / (target >= 0).sum()).backward()
    return [operand.grad for operand in operands]


def make_bare_products(input: Tensor, weight: Tensor) -> Callable[[], None]:
    """Return the three products of all rows, with preallocated logits and new gradients."""
    logits = input.new_zeros(len(input), len(weight))

    def multiply() -> None:
        torch.mm(input, weight.T, out=logits)
        torch.mm(logits, weight)
        torch.mm(logits.T, input)

    return multiply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEFAULT_SHAPES, default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--shape", type=int, nargs=3)
    parser.add_argument("--ignored", type=float, default=0.0, help="the fraction of ignored rows")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--metrics", nargs="+", default=["time", "memory", "error"])
    parser.add_argument("--skip", nargs="+", default=[], help="the names of baselines to omit")
    arguments = parser.parse_args()
    device, dtype = arguments.device, getattr(torch, arguments.dtype)
    row_count, feature_count, class_count = arguments.shape or DEFAULT_SHAPES[device]

    torch.manual_seed(0)
    input = torch.randn(row_count, feature_count, device=device).to(dtype)
    weight = torch.randn(class_count, feature_count, device=device)
    weight = weight.mul_(2 / feature_count**0.5).to(dtype)
    # Zipf's law, so that the frequent classes accumulate gradients from many rows.
    target = (class_count ** torch.rand(row_count, device=device)).long() - 1
    target[torch.rand(row_count, device=device) < arguments.ignored] = -100
    operands = input.detach().requires_grad_(), weight.detach().requires_grad_(), target
    runs = {
        name: partial(compute_gradients, function, *operands)
        for name, function in collect_implementations(device).items()
        if name not in arguments.skip
    }
    print(f"{row_count} x {feature_count} x {class_count} {dtype}, {arguments.ignored:.0%} ignored")

    if "time" in arguments.metrics:
        timed = {"three bare products": make_bare_products(input, weight), **runs}
        rounds = [
            [measure_seconds(run, device) for run in timed.values()]
            for _ in range(1 + arguments.repeats)  # The first round is a warm-up.
        ]
        # Ratios within a round cancel the slow drift of the clock frequency.
        times = torch.tensor(rounds[1:])
        medians, ratios = times.quantile(0.5, 0), (times / times[:, :1]).quantile(0.5, 0)
        for name, seconds, ratio in zip(timed, medians, ratios, strict=True):
            print(f"{name:26}{1000 * seconds:9.1f} ms {ratio:6.2f} x the products")
    if "memory" in arguments.metrics:
        logits_bytes = row_count * class_count * dtype.itemsize
        for name, run in runs.items():
            run()  # The first call allocates the BDR's state, and the libraries' workspaces.
            extra_bytes = measure_peak_bytes(run, device) - input.nbytes - weight.nbytes
            print(f"{name:26}{extra_bytes / logits_bytes:9.3f} x the logits beside the gradients")
    if "error" in arguments.metrics:
        exact = compute_exact_gradients(*operands)
        for name, run in runs.items():
            errors = [(x - y).norm() / y.norm() for x, y in zip(run(), exact, strict=True)]
            print(f"{name:26}{errors[0]:9.1e} (input) {errors[1]:.1e} (weight) relative error")


if __name__ == "__main__":
    main()
