"""The values, weights and recorded statistics of BDR's losses."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fastbdr
from tests import helpers

OPTIONS = [{}, {"label_smoothing": 0.1}, {"weight": torch.tensor([1.0, 2, 3, 4, 5])}]


def make_batch(device, *extra):
    logits = torch.randn(6, 5, *extra, device=device, requires_grad=True)
    return logits, torch.randint(5, (6, *extra), device=device), torch.tensor([9, 2, 4, 0, 7, 5])


@pytest.mark.parametrize("extra", [(), (3,)])
@pytest.mark.parametrize("options", OPTIONS)
def test_removed_sample_stays_in_the_denominator(device, options, extra):
    logits, target, index = make_batch(device, *extra)
    options = {k: v.to(device) if k == "weight" else v for k, v in options.items()}
    bdr = fastbdr.BDR(10)
    bdr.exclude([2, 7])
    loss = bdr.cross_entropy(logits, target, index, **options)

    rows = F.cross_entropy(logits, target, reduction="none", **options)
    denominator = options.get("weight", torch.ones(5, device=device))[target].sum()
    expected = rows[[0, 2, 3, 5]].sum() / denominator
    torch.testing.assert_close(loss, expected)
    (gradient,) = torch.autograd.grad(loss, logits)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, logits)[0])
    assert not gradient[[1, 4]].any()


@pytest.mark.parametrize("options", OPTIONS)
def test_unweighted_nll_is_recorded(options):
    logits, target, index = make_batch("cpu")
    bdr = fastbdr.BDR(10, policy=fastbdr.Periodic())
    bdr.cross_entropy(logits, target, index, **options)
    torch.testing.assert_close(bdr.scores[index], F.cross_entropy(logits, target, reduction="none"))


def test_score_is_independent_of_sequence_length(device):
    bdr = fastbdr.BDR(2, policy=fastbdr.Periodic())
    losses = torch.tensor([[2.0, 2, 2, 2], [2, torch.nan, 9, 9]], device=device)
    mask = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0]], device=device)
    assert bdr.record(losses, torch.arange(2), mask) == 2
    assert bdr.scores.tolist() == [2, 2]


def test_no_grad_gives_plain_loss_and_records_nothing():
    logits, target, index = make_batch("cpu")
    bdr = fastbdr.BDR(10)
    bdr.exclude(index)
    with torch.no_grad():
        loss = bdr.cross_entropy(logits, target, index)
        assert bdr.record(torch.ones(6), index) == 1
    torch.testing.assert_close(loss, F.cross_entropy(logits, target))
    with pytest.warns(UserWarning, match="nothing recorded"):
        bdr.step()


def test_accumulated_gradients_equal_the_whole_batch(device):
    logits, target, index = make_batch(device)
    bdr = fastbdr.BDR(10)
    bdr.exclude([9, 2])
    (whole,) = torch.autograd.grad(bdr.cross_entropy(logits, target, index), logits)
    for part in torch.arange(6).split(3):
        (bdr.cross_entropy(logits[part], target[part], index[part]) / 2).backward()
    torch.testing.assert_close(logits.grad, whole)


def test_autocast_gives_a_float32_loss(device):
    (model, _), (x, y) = helpers.make_model_and_optimizer(), helpers.make_blobs(64)[0].tensors
    model, x, y = model.to(device), x.to(device), y.to(device)
    with torch.autocast(device, torch.bfloat16):
        loss = fastbdr.BDR(64).cross_entropy(model(x), y, torch.arange(64))
        torch.testing.assert_close(loss, F.cross_entropy(model(x).float(), y))


@pytest.mark.parametrize("skip_learned", [False, True])
def test_compiled_training_equals_eager_training(device, skip_learned):
    data, is_flipped = helpers.make_blobs()
    x, y = (part.to(device) for part in data.tensors)

    def train(wrap):
        bdr, (model, optimizer) = (
            fastbdr.BDR(600, seed=0, skip_learned=skip_learned),
            helpers.make_model_and_optimizer(),
        )
        model.to(device)
        compute_loss = wrap(lambda x, y, index: bdr.cross_entropy(model(x), y, index))
        for _ in range(5):
            for index in bdr.indices().to(device).split(50):
                helpers.run_optimizer_step(optimizer, compute_loss(x[index], y[index], index))
            resumed = fastbdr.BDR(600, skip_learned=skip_learned)
            resumed.load_state_dict(bdr.state_dict())
            assert len(resumed.indices()) == 0
            bdr.step()
        return bdr.keep, model.weight

    torch.compiler.reset()
    compiled = train(lambda step: torch.compile(step, fullgraph=True, dynamic=True))
    torch.testing.assert_close(compiled, train(lambda step: step))
    helpers.assert_noise_removed(compiled[0], is_flipped)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b, x, y, i: b.record(x.sum(), i), ValueError, 'reduction="none"'),
        (lambda b, x, y, i: b.cross_entropy(x, y, i + 5), IndexError, "14 is out of range for 10"),
        (lambda b, x, y, i: b.cross_entropy(x, y, -i), IndexError, "-9 is out of range"),
        (lambda b, x, y, i: b.cross_entropy(x, y, i[:4]), ValueError, "4 entries.*6 samples"),
        (lambda b, x, y, i: b.record(x[:, 0], i[:4]), ValueError, "4 entries.*6 samples"),
        (lambda b, x, y, i: b.cross_entropy(x, x.softmax(1), i), ValueError, "record=False"),
        (lambda b, x, y, i: b.observe(x, x.softmax(1), i), ValueError, "must hold class indices"),
        (lambda b, x, y, i: b.cross_entropy(x, y, i.float()), TypeError, "hold integers"),
        (lambda b, x, y, i: b.record(x[:, 0], i, logits=x), ValueError, "got only logits"),
        (
            lambda b, x, y, i: b.record(x[:4, 0], i, logits=x, target=y),
            ValueError,
            "6 rows like logits, got 4",
        ),
        (lambda b, x, y, i: b.record(x, i, mask=x[0] > 0), ValueError, "mask must have shape"),
    ],
)
def test_invalid_argument_raises_and_records_nothing(call, error, message):
    bdr = fastbdr.BDR(10)
    with pytest.raises(error, match=message):
        call(bdr, *make_batch("cpu"))
    assert bdr.suspects() == []


def test_missing_step_warns_once():
    bdr, (logits, target, index) = fastbdr.BDR(10), make_batch("cpu")
    with pytest.warns(UserWarning, match=r"without a call of bdr\.step") as caught:
        [bdr.cross_entropy(logits, target, index) for _ in range(10)]
    assert [warning.filename for warning in caught] == [__file__]


def test_training_works_after_audit_in_inference_mode(device):
    bdr, (logits, target, index) = fastbdr.BDR(10, max_removed=0.5), make_batch(device)
    with torch.inference_mode():
        bdr.observe(logits, target, index)
        bdr.step()
        bdr.load_state_dict(bdr.state_dict())
    bdr.exclude(9)
    bdr.cross_entropy(logits, target, index)
    bdr.step()
    assert bdr.weights(index).device == logits.device
    assert [entry.recorded for entry in bdr.history] == [6, 6]


@pytest.mark.parametrize("policy", [fastbdr.Classic(0, 7, 0.3), fastbdr.Periodic(0, 2)])
def test_published_policies_remove_and_resume_on_device(device, policy):
    (data, is_flipped), (model, optimizer) = (
        helpers.make_blobs(),
        helpers.make_model_and_optimizer(),
    )
    x, y, model = *(part.to(device) for part in data.tensors), model.to(device)
    bdr = fastbdr.BDR(600, policy=policy)
    for _ in range(4):
        for index in bdr.indices().split(32):
            helpers.run_optimizer_step(
                optimizer, bdr.cross_entropy(model(x[index]), y[index], index)
            )
        bdr.step()
        bdr.load_state_dict(bdr.state_dict())
    assert (~bdr.keep & is_flipped).sum() > 50


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 3)])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_binary_loss_equals_torch_without_removed_samples(device, shape, reduction):
    logits = torch.randn(shape, device=device, requires_grad=True)
    target = torch.randint(2, shape, device=device).float()
    weight, pos_weight = torch.rand(2, *shape, device=device) + 0.5
    bdr = fastbdr.BDR(6)
    bdr.exclude([1, 4])
    loss = bdr.binary_cross_entropy_with_logits(
        logits, target, torch.arange(6), weight, pos_weight=pos_weight, reduction=reduction
    )
    masked_weight = weight.index_fill(0, torch.tensor([1, 4], device=device), 0)
    expected = F.binary_cross_entropy_with_logits(
        logits, target, masked_weight, reduction=reduction, pos_weight=pos_weight
    )
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (loss, expected)))


BINARY_CALLS = {
    "fused": lambda bdr, z, y, i: bdr.binary_cross_entropy_with_logits(z, y.float(), i),
    "record": lambda bdr, z, y, i: bdr.record(z.square(), i, logits=z, target=y.float()),
    "record a column": lambda bdr, z, y, i: bdr.record(z.square(), i, logits=z[:, None], target=y),
    "observe": lambda bdr, z, y, i: bdr.observe(z, y.bool(), i),
}


@pytest.mark.parametrize("call", BINARY_CALLS.values(), ids=BINARY_CALLS)
def test_binary_logit_is_recorded_as_two_classes(device, call):
    logits, target = torch.randn(8, device=device), torch.randint(2, (8,), device=device)
    bdr, expected = (fastbdr.BDR(8, policy=fastbdr.Periodic()) for _ in range(2))
    call(bdr, logits, target, torch.arange(8))
    expected.cross_entropy(F.pad(logits[:, None], (1, 0)), target, torch.arange(8))
    torch.testing.assert_close(bdr.scores, expected.scores)
    actual_rows, expected_rows = (
        [(suspect.index, suspect.label, suspect.predicted) for suspect in run.suspects()]
        for run in (bdr, expected)
    )
    assert actual_rows == expected_rows


def test_record_with_logits_returns_the_custom_loss_and_stores_the_logits(device):
    logits, target, index = make_batch(device)
    losses = F.multi_margin_loss(logits, target, reduction="none")
    mask = torch.arange(6, device=device) != 3
    bdr = fastbdr.BDR(10, policy=fastbdr.Periodic())
    bdr.exclude(index[0])
    loss = bdr.record(losses, index, mask, logits=logits, target=target)
    torch.testing.assert_close(loss, losses[[1, 2, 4, 5]].sum() / 5)
    suspects = {suspect.index: suspect for suspect in bdr.suspects()}
    assert sorted(suspects) == sorted(index[mask.cpu()].tolist())
    assert suspects[2].score == pytest.approx(F.cross_entropy(logits[1], target[1]).item())
    assert (suspects[2].label, suspects[2].predicted) == (target[1], logits[1].argmax())


def test_record_with_multi_label_logits_omits_masked_labels():
    logits, target = torch.tensor([[9.0, -1.0], [9.0, -1.0]]), torch.zeros(2, 2)
    losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    mask = torch.tensor([[True, True], [False, True]])
    bdr = fastbdr.BDR(2, policy=fastbdr.Periodic())
    bdr.record(losses, torch.arange(2), mask, logits=logits, target=target)
    torch.testing.assert_close(bdr.scores, torch.stack([losses[0].mean(), losses[1, 1]]))
    assert [suspect.label == suspect.predicted for suspect in bdr.suspects()] == [False, True]


def test_observe_accepts_ndarrays():
    logits, target, index = (part.detach() for part in make_batch("cpu"))
    arrays = [part.flip(0).numpy()[::-1] for part in (logits.double(), target.int(), index)]
    for array in arrays:
        array.flags.writeable = False
    bdr = fastbdr.BDR(10, policy=fastbdr.Periodic())
    bdr.observe(*arrays)
    expected = F.cross_entropy(logits, target, reduction="none")
    np.testing.assert_allclose(bdr.scores[index], expected, rtol=1e-5)


@pytest.mark.parametrize("record", [False, True])
@pytest.mark.parametrize("extra", [(), (2,)])
def test_uint8_class_156_is_not_ignore_index(device, record, extra):
    logits = torch.randn(3, 171, *extra, device=device)
    target = torch.full((3, *extra), 156, dtype=torch.uint8, device=device)
    target[0] = 7
    loss = fastbdr.BDR(3).cross_entropy(logits, target, torch.arange(3), record=record)
    torch.testing.assert_close(loss, F.cross_entropy(logits, target.long()))


CHECKPOINTED_LOSSES = {
    "cross_entropy": lambda bdr, z, y, i: bdr.cross_entropy(z, y, i),
    "record": lambda bdr, z, y, i: bdr.record(F.cross_entropy(z, y, reduction="none"), i),
}


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("compute_loss", CHECKPOINTED_LOSSES.values(), ids=CHECKPOINTED_LOSSES)
def test_activation_checkpointing_changes_no_result(compute_loss, use_reentrant):
    dataset, _ = helpers.make_blobs()

    def train(call):
        bdr = fastbdr.BDR(dataset, policy=fastbdr.Classic(every_batches=7, start=0.3), seed=0)
        (model, optimizer), losses = helpers.make_model_and_optimizer(), []
        for _ in range(3):
            for index, (x, y) in helpers.SlicingLoader(bdr, dataset):
                losses.append(call(compute_loss, bdr, model(x), y, index))
                helpers.run_optimizer_step(optimizer, losses[-1])
            bdr.step()
        assert not bdr.keep.all()
        return bdr.keep, model.weight, torch.stack(losses)

    expected = train(lambda function, *args: function(*args))
    actual = train(lambda *args: checkpoint(*args, use_reentrant=use_reentrant))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_validation_in_a_reentrant_checkpoint_gives_the_plain_loss():
    bdr, (logits, target, index) = fastbdr.BDR(10), make_batch("cpu")
    bdr.exclude(index)
    with torch.no_grad():
        loss = checkpoint(bdr.cross_entropy, logits, target, index, use_reentrant=True)
    torch.testing.assert_close(loss, F.cross_entropy(logits, target))
    assert bdr.suspects() == []
