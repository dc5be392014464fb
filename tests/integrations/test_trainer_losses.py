"""`BDRTrainer` keeps the loss of any model, weights its gradient and records each sample's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from fastbdr.integrations.transformers import BDRTrainer
from tests.integrations.architectures import ARCHITECTURES, SAMPLE_COUNT
from tests.integrations.assertions import assert_same_training, get_recorded_losses
from tests.integrations.trainer_runs import build_bdr, make_arguments

EXCLUDED = [1, 4, 5]
# `bdr.linear_cross_entropy` computes their loss, and rounds differently.
FUSED_ARCHITECTURES = {"gpt2", "llama", "llama_lora", "llama_prompt_tuning", "mixtral", "jetmoe"}
OPTIONS = {
    "num_train_epochs": 2,
    "per_device_train_batch_size": 4,
    "optim": "sgd",
    "logging_steps": 1,
    "train_sampling_strategy": "sequential",
}


def compute_focal_loss(outputs, labels, num_items_in_batch):
    losses = F.cross_entropy(outputs.logits, labels, reduction="none")
    return (losses * (1 - (-losses).exp())).sum() / num_items_in_batch


class ConsistencyTrainer(hf.Trainer):
    """R-Drop: overrides `compute_loss` without calling it, and runs the model twice."""

    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        first, second = model(**inputs).logits, model(**inputs).logits
        return (
            F.cross_entropy(first, labels)
            + F.cross_entropy(second, labels)
            + F.mse_loss(first, second)
        )


class BDRConsistencyTrainer(ConsistencyTrainer, BDRTrainer):
    pass


class BDRSeq2SeqTrainer(BDRTrainer, hf.Seq2SeqTrainer):
    pass


SETUPS = {
    **{name: (name, {}) for name in ARCHITECTURES},
    **{
        f"{name}-{label}": (name, options)
        for name in ("bert_classification", "llama", "bart")
        for label, options in {
            "accumulation": {"gradient_accumulation_steps": 2},
            "autocast": {"bf16": True},
            "bfloat16": {"dtype": torch.bfloat16},
            "checkpointing": {"activation_checkpointing": True},
        }.items()
    },
    "llama_lora-autocast": ("llama_lora", {"bf16": True, "gradient_accumulation_steps": 2}),
    "bert_question_answering-autocast": ("bert_question_answering", {"bf16": True}),
    "mixtral-accumulation": ("mixtral", {"gradient_accumulation_steps": 2}),
    "llama-label_smoothing": ("llama", {"label_smoothing_factor": 0.1}),
    "compute_loss_func": ("bert_classification", {"compute_loss_func": compute_focal_loss}),
}


def train(trainer_class, output_directory, name, samples=None, *, dtype=None, **options):
    architecture = ARCHITECTURES[name]
    trainer_options = {
        key: options.pop(key) for key in ("bdr", "compute_loss_func") & options.keys()
    }
    trainer = trainer_class(
        architecture.make_model().to(dtype),
        make_arguments(output_directory, **OPTIONS | options),
        train_dataset=samples or architecture.make_samples(),
        **trainer_options,
    )
    trainer.train()
    return trainer


def train_with_other_labels(trainer_class, output_directory, name, changed, **options):
    """Train for one epoch without the `EXCLUDED` samples, with other labels for `changed`."""
    architecture = ARCHITECTURES[name]
    samples = architecture.make_samples()
    for index in changed:
        for key in architecture.draw_labels(samples[index]):
            samples[index][key] = change_label(samples[index][key])
    bdr = partial(build_bdr, excluded=EXCLUDED)
    trainer = train(trainer_class, output_directory, name, samples, bdr=bdr, **options)
    return nn.utils.parameters_to_vector(trainer.model.parameters())


def change_label(label):
    """Return another valid label, with the same ignored positions."""
    if not isinstance(label, torch.Tensor):
        return change_label(torch.tensor(label)).item()
    if label.is_floating_point():
        return 1 - label
    return label.where((label < 0) | (label == 255), torch.where(label == 1, 2, 1))


@pytest.mark.parametrize("setup", SETUPS)
def test_parameters_and_logs_match_trainer(tmp_path, setup):
    name, options = SETUPS[setup]
    expected = train(hf.Trainer, tmp_path, name, **options)
    actual = train(BDRTrainer, tmp_path, name, bdr=build_bdr, **options)
    tolerance = 0
    if name in FUSED_ARCHITECTURES and "label_smoothing_factor" not in options:
        tolerance = 0.02 if options.keys() & {"bf16", "dtype"} else 1e-5
    assert_same_training(actual, expected, tolerance)


# Class weights are left out: a removed sample's label is part of that mean's denominator.
@pytest.mark.parametrize("setup", [setup for setup in SETUPS if setup != "bert_class_weights"])
def test_labels_of_removed_samples_have_no_effect(tmp_path, setup):
    name, options = SETUPS[setup]
    original, changed = (
        train_with_other_labels(BDRTrainer, tmp_path, name, changed, num_train_epochs=1, **options)
        for changed in ([], EXCLUDED)
    )
    torch.testing.assert_close(original, changed, rtol=0, atol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_recorded_loss_is_model_loss_of_each_sample(tmp_path, name):
    architecture = ARCHITECTURES[name]
    model, samples = architecture.make_model().eval(), architecture.make_samples()
    model.train = lambda mode=True: model  # no dropout
    arguments = make_arguments(tmp_path, **OPTIONS | {"learning_rate": 0.0, "num_train_epochs": 1})
    trainer = BDRTrainer(model, arguments, train_dataset=samples)
    trainer.train()
    options = {"output_router_logits": False} if architecture.has_auxiliary_loss else {}
    outputs = [model(**hf.default_data_collator([sample]), **options) for sample in samples]
    expected = torch.stack([o["loss"] if isinstance(o, dict) else o[0] for o in outputs]).detach()
    torch.testing.assert_close(get_recorded_losses(trainer.bdr), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["gemma2", "llama"])
def test_update_is_that_of_loss_without_removed_samples(tmp_path, name):
    """One step of SGD on a full batch, against the loss written out."""
    weights = torch.ones(SAMPLE_COUNT).index_fill(0, torch.tensor(EXCLUDED), 0)
    options = {"per_device_train_batch_size": SAMPLE_COUNT, "max_steps": 1, "max_grad_norm": 0}
    trainer = train(
        BDRTrainer, tmp_path, name, bdr=partial(build_bdr, excluded=EXCLUDED), **options
    )
    model = ARCHITECTURES[name].make_model()
    batch = hf.default_data_collator(trainer.train_dataset)
    logits, target = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    losses = F.cross_entropy(logits.transpose(1, 2), target, reduction="none")
    (losses.sum(1) @ weights / (target != -100).sum()).backward()
    torch.optim.SGD(model.parameters(), trainer.args.learning_rate).step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


def test_nan_target_of_removed_sample_has_no_effect(tmp_path):
    samples = ARCHITECTURES["bert_regression"].make_samples()
    train_without_excluded = partial(
        train, BDRTrainer, tmp_path, "bert_regression", bdr=partial(build_bdr, excluded=EXCLUDED)
    )
    expected = train_without_excluded(samples).model.state_dict()
    samples[EXCLUDED[0]]["labels"] = torch.nan
    torch.testing.assert_close(train_without_excluded(samples).model.state_dict(), expected)


def test_overridden_compute_loss_is_kept_and_weighted(tmp_path):
    name = "bert_classification"
    expected = train(ConsistencyTrainer, tmp_path, name)
    assert_same_training(train(BDRConsistencyTrainer, tmp_path, name, bdr=build_bdr), expected)
    original, removed_changed, kept_changed = (
        train_with_other_labels(BDRConsistencyTrainer, tmp_path, name, changed)
        for changed in ([], EXCLUDED, [0])
    )
    assert torch.equal(original, removed_changed)
    assert not torch.equal(original, kept_changed)


def test_seq2seq_trainer_can_be_a_base_class(tmp_path):
    architecture = ARCHITECTURES["bart"]
    trainers = []
    for trainer_class in BDRSeq2SeqTrainer, hf.Seq2SeqTrainer:
        arguments = make_arguments(tmp_path, hf.Seq2SeqTrainingArguments, **OPTIONS)
        model, samples = architecture.make_model(), architecture.make_samples()
        trainers.append(trainer_class(model, arguments, train_dataset=samples))
        trainers[-1].train()
    assert_same_training(*trainers)


def test_torch_compile_weights_the_gradient(tmp_path):
    options = {"torch_compile": True, "torch_compile_backend": "aot_eager", "max_steps": 2}
    torch.compiler.reset()
    graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = train_with_other_labels(BDRTrainer, tmp_path, "llama", EXCLUDED, **options)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graph_count
    expected = train_with_other_labels(BDRTrainer, tmp_path, "llama", [], max_steps=2)
    torch.testing.assert_close(compiled, expected)


class Gather(torch.autograd.Function):
    """`torch.nn.parallel._functions.Gather`, which accepts no CPU tensors."""

    @staticmethod
    def forward(ctx, *tensors):
        ctx.sizes = [len(tensor) for tensor in tensors]
        return torch.cat(tensors)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.split(ctx.sizes)


class CPUDataParallel(nn.DataParallel):
    def forward(self, input_ids, labels, **options):
        chunks = zip(input_ids.chunk(3), labels.chunk(3), strict=True)
        outputs = [self.module(input_ids=x, labels=y, **options) for x, y in chunks]
        return {
            "loss": sum(o.loss for o in outputs),
            "logits": Gather.apply(*(o.logits for o in outputs)),
        }


def test_data_parallel_weights_each_replica(tmp_path):
    class DataParallelTrainer(BDRTrainer):
        def training_step(self, model, *args):
            return super().training_step(CPUDataParallel(model), *args)

    options = {"per_device_train_batch_size": 5}
    actual = train_with_other_labels(DataParallelTrainer, tmp_path, "gemma2", EXCLUDED, **options)
    expected = train_with_other_labels(BDRTrainer, tmp_path, "gemma2", [], **options)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("change_outputs", "message"),
    [
        (lambda outputs: {"loss": outputs.loss}, 'must return "logits"'),
        (lambda outputs: {**outputs, "logits": outputs.logits.detach()}, "no gradient reached"),
        (lambda outputs: {**outputs, "logits": outputs.logits.softmax(1)}, "no gradient reached"),
        (lambda outputs: {**outputs, "logits": outputs.logits[:1]}, "one row for each"),
    ],
)
def test_unusable_outputs_raise_before_first_update(tmp_path, change_outputs, message):
    architecture = ARCHITECTURES["bert_classification"]
    model = architecture.make_model()
    model.register_forward_hook(lambda _, __, outputs: change_outputs(outputs))
    trainer = BDRTrainer(model, make_arguments(tmp_path), train_dataset=architecture.make_samples())
    with pytest.raises(ValueError, match=message):
        trainer.train()
    torch.testing.assert_close(model.state_dict(), architecture.make_model().state_dict())
