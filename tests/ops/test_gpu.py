"""Tests that need a real GPU: synchronization, streams, CUDA graphs and devices."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.utils import counters

import fastbdr
from fastbdr.ops.devices import get_cuda_unavailable_reason

pytestmark = pytest.mark.cuda


@pytest.fixture(params=[(64, 10), (60_000, 10), (512, 1000), (64, 50_257)], ids=str)
def batch(request):
    logits = torch.randn(request.param, device="cuda")
    return logits, torch.randint(logits.shape[1], logits.shape[:1], device="cuda")


def run_all_ops(logits, target):
    logits = logits.detach().requires_grad_()
    loss = fastbdr.cross_entropy(logits, target)
    analysis = fastbdr.analyze_logits(logits, target)
    second_analysis = fastbdr.analyze(analysis.losses)
    statistics = [
        analysis.threshold,
        analysis.variance,
        analysis.histogram,
        analysis.keep,
        second_analysis.threshold,
    ]
    return [
        loss.detach(),
        *torch.autograd.grad(loss, logits),
        fastbdr.filter(analysis.losses),
        *statistics,
    ]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_kernels_are_available():
    assert get_cuda_unavailable_reason(0) == ""


def test_results_are_bitwise_reproducible(batch):
    first = run_all_ops(*batch)
    for _ in range(10):
        assert_same_bits(run_all_ops(*batch), first)


def test_ops_do_not_synchronize(batch):
    logits, target = batch
    bdr = fastbdr.BDR(len(target), policy=fastbdr.Classic(every_batches=1))
    index = torch.arange(len(target))
    bdr.cross_entropy(logits, target, index)  # The first batch moves the sample table to the GPU.
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_all_ops(logits, target)
        fused = bdr.cross_entropy(logits, target, index)
        unfused = bdr.record(fastbdr.cross_entropy(logits, target, reduction="none"), index)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(fused, unfused)


def test_ops_run_on_current_stream(batch):
    logits, target = batch
    expected, delayed_logits = run_all_ops(logits, target), torch.zeros_like(logits)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        actual = run_all_ops(delayed_logits.copy_(logits), target)
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


def test_cuda_graph_replays_on_new_input(batch):
    logits, target = batch
    bdr = fastbdr.BDR(len(target), policy=fastbdr.Classic(every_batches=2))
    index = torch.arange(len(target), device="cuda")
    run_all_ops(logits, target)
    bdr.cross_entropy(logits, target, index)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run_all_ops(logits, target)
        bdr.cross_entropy(logits, target, index)
    logits.mul_(3)
    graph.replay()
    assert_same_bits(captured, run_all_ops(logits, target))
    bdr.step()
    assert bdr.history[-1].mean == pytest.approx(float(captured[0]), rel=1e-5)


def test_cuda_graph_does_not_capture_deferred_weights():
    bdr = fastbdr.BDR(8, policy=fastbdr.Classic(every_batches=1))
    losses, index = torch.ones(8, device="cuda"), torch.arange(8, device="cuda")
    bdr.record(losses, index)  # Its decision is deferred until the next batch.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = bdr.record(losses, index, reduction="sum")
    bdr.exclude([0, 1, 2])
    graph.replay()
    assert total == 5


def test_cuda_graph_computes_entropy_of_removed_samples():
    bdr, index = fastbdr.BDR(4), torch.arange(4, device="cuda")
    bdr.exclude(1)
    hidden = torch.randn(4, 64, 16, device="cuda", requires_grad=True)
    head_weight = torch.randn(5000, 16, device="cuda")
    target = torch.randint(5000, (4, 64), device="cuda")
    expected, actual = {}, {}
    bdr.linear_cross_entropy(hidden, head_weight, target, index, metrics=expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bdr.linear_cross_entropy(hidden, head_weight, target, index, metrics=actual)
    graph.replay()
    torch.testing.assert_close(actual["entropy"], expected["entropy"], rtol=1e-3, atol=1e-3)


def test_segment_ids_can_be_on_cpu():
    logits, target = torch.randn(12, 5, device="cuda"), torch.randint(5, (12,), device="cuda")
    segment_ids = torch.arange(12) // 4
    loss = fastbdr.BDR(3).cross_entropy(logits, target, torch.arange(3), segment_ids=segment_ids)
    torch.testing.assert_close(loss, F.cross_entropy(logits, target))


def test_positions_move_with_sample_table():
    bdr, index = fastbdr.BDR(4), torch.arange(4)
    bdr.cross_entropy(torch.randn(4, 5, 6), torch.randint(5, (4, 6)), index)
    bdr.weights(index.cuda())
    bdr.step()
    assert bdr.history[-1].recorded == 4


@pytest.mark.parametrize("index_device", ["cpu", "cuda"])
def test_compiled_loss_moves_table_without_recompiling(index_device):
    logits, target = torch.randn(64, 10, device="cuda"), torch.randint(10, (64,), device="cuda")
    bdr, index = fastbdr.BDR(64), torch.arange(64, device=index_device)
    torch.compiler.reset()
    compiled = torch.compile(bdr.cross_entropy, fullgraph=True, backend="aot_eager")
    compiled(logits, target, index)
    with torch.compiler.set_stance("fail_on_recompile"):
        loss = compiled(2 * logits, target, index)
    bdr.step()
    assert bdr.history[-1].mean == pytest.approx(float(loss), rel=1e-5)


@pytest.mark.parametrize("position_shape", [(), (6,)], ids=["samples", "tokens"])
def test_reduce_overhead_mode_keeps_cuda_graphs(position_shape):
    model, bdr = torch.nn.Linear(8, 10).cuda(), fastbdr.BDR(320)
    inputs = torch.randn(320, *position_shape, 8, device="cuda")
    target = torch.randint(10, inputs.shape[:-1], device="cuda")
    torch.compiler.reset()

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def compute_loss(inputs, target, index):
        return bdr.cross_entropy(model(inputs).movedim(-1, 1), target, index)

    counters.clear()
    for index in torch.arange(320, device="cuda").split(32):
        model.zero_grad()
        compute_loss(inputs[index], target[index], index).backward()
    bdr.step()
    assert counters["inductor"]["cudagraph_skips"] == 0
    expected = F.cross_entropy(model(inputs).movedim(-1, 1), target).item()
    assert bdr.history[-1].mean == pytest.approx(expected, rel=1e-4)


def test_pinned_index_can_be_overwritten_after_call():
    bdr, losses = fastbdr.BDR(8), torch.ones(4, device="cuda")
    bdr.exclude([0, 1, 2, 3])
    index = torch.arange(4).pin_memory()
    bdr.record(losses, index, reduction="sum")
    torch.cuda._sleep(50_000_000)
    total = bdr.record(losses, index, reduction="sum")
    index += 4
    assert total == 0


@pytest.fixture(scope="session")  # torch's allocator keeps blocks that refer to its stream.
def green_context():
    torch.cuda.synchronize()
    return torch.cuda.GreenContext.create(num_sms=8, device_id=0)


@pytest.fixture
def large_batch():
    """Enough rows for the largest cooperative launch."""
    logits = torch.randn(1_000_000, 10, device="cuda")
    return logits, torch.randint(10, logits.shape[:1], device="cuda")


def test_ops_run_on_subset_of_multiprocessors(green_context, large_batch):
    expected, stream = run_all_ops(*large_batch), green_context.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        actual = run_all_ops(*large_batch)
    stream.synchronize()
    torch.testing.assert_close(actual, expected)


@pytest.fixture
def nccl_group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("nccl_group")
def test_ops_run_beside_nccl_kernels(large_batch):
    expected, sent = run_all_ops(*large_batch), torch.rand(2**28, device="cuda")
    received = torch.zeros_like(sent)
    # With one rank, an all-reduce would launch no kernel.
    transfers = [dist.all_to_all_single(received, sent, async_op=True) for _ in range(20)]
    results = [run_all_ops(*large_batch) for _ in range(5)]
    transfers[-1].wait()
    assert torch.equal(received, sent)
    for actual in results:
        assert_same_bits(actual, expected)


def test_device_mismatch_raises_runtime_error(batch):
    with pytest.raises(RuntimeError, match="target is on cpu, but logits is on cuda:0"):
        fastbdr.cross_entropy(batch[0], batch[1].cpu())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_non_current_device(batch):
    actual = run_all_ops(*(tensor.to("cuda:1") for tensor in batch))
    assert torch.cuda.current_device() == 0
    assert_same_bits([tensor.to("cuda:0") for tensor in actual], run_all_ops(*batch))
