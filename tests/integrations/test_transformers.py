"""The training loop of `BDRTrainer`: its plan, logs, checkpoints and configuration."""

import math
import signal
from functools import partial

import datasets
import pytest
import torch
import transformers as hf
from torch.utils.data import WeightedRandomSampler

import fastbdr
from fastbdr.integrations.transformers import BDRTrainer
from tests import helpers
from tests.integrations import trainer_runs
from tests.integrations.assertions import assert_resumed_run_matches
from tests.integrations.trainer_runs import (
    IS_FLIPPED,
    SAMPLE_COUNT,
    RecordingTrainer,
    build_classifier,
    build_model,
    collate_with_padding,
    list_checkpoints,
    make_arguments,
    make_sentences,
    run_training,
)
from tests.multiprocess import run_on_two_ranks

SKIP_LEARNED = {"skip_learned": True}


def make_trainer(output_directory, trainer_class=RecordingTrainer, *, options=None, **arguments):
    options = {"model": build_classifier(), "train_dataset": make_sentences()} | (options or {})
    args = make_arguments(output_directory, **{"num_train_epochs": 1} | arguments)
    return trainer_class(args=args, data_collator=collate_with_padding, **options)


def get_trained_indices(trainer):
    return [index for batch in trainer.batches for index in batch]


def test_language_model_with_noise_rate_removes_random_sequences(tmp_path):
    noise = torch.randint(1, 12, (SAMPLE_COUNT, 7)).tolist()
    texts = [[1 + (i + j) % 11 for j in range(3 + i % 5)] for i in range(SAMPLE_COUNT)]
    data = [{"input_ids": noise[i] if IS_FLIPPED[i] else text} for i, text in enumerate(texts)]
    model = build_model(hf.LlamaForCausalLM, hf.LlamaConfig)
    bdr = fastbdr.BDR(data, policy=fastbdr.Auto(noise_rate=0.1))
    trainer = BDRTrainer(model, make_arguments(tmp_path), collate_with_padding, data, bdr=bdr)
    trainer.train()
    helpers.assert_noise_removed(trainer.bdr.keep, IS_FLIPPED)


@pytest.mark.parametrize("bdr_options", [{}, SKIP_LEARNED], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 3, "dataloader_drop_last": True}, {"max_steps": 170}],
    ids=str,
)
def test_steps_evaluations_and_schedule_match_plan(tmp_path, bdr_options, options):
    run = run_training(tmp_path, bdr_options, eval_strategy="steps", eval_steps=10, **options)
    step_count, planned_count = run["steps"]
    assert (step_count, run["learning_rate"], len(run["removed_counts"])) == (planned_count, 0, 6)
    assert sum("eval_loss" in entry for entry in run["logs"]) == math.ceil(planned_count / 10)
    assert run["logs"][-1]["bdr/removed"] == (~run["keep"]).sum()
    helpers.assert_noise_removed(run["keep"], IS_FLIPPED)
    assert (len(run["batches"]) < 170) == bool(bdr_options)


@pytest.mark.parametrize("accumulation_steps", [1, 3])
def test_logs_have_mean_loss_and_counts_when_epochs_shrink(tmp_path, accumulation_steps):
    class Logger(hf.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            entries.append(logs)

    entries, model = [], build_classifier()
    torch.nn.init.zeros_(model.classifier.weight)  # every sample's loss is ln 3
    model.accepts_loss_kwargs = False  # so that the Trainer averages the accumulated batches
    bdr = fastbdr.BDR(SAMPLE_COUNT, policy=fastbdr.Periodic(every_epochs=100))
    bdr.exclude(range(181))
    make_trainer(
        tmp_path,
        options={"model": model, "bdr": bdr, "callbacks": [Logger()]},
        num_train_epochs=3,
        learning_rate=0.0,
        logging_steps=4,
        gradient_accumulation_steps=accumulation_steps,
    ).train()
    losses = [entry.get("loss", entry.get("train_loss")) for entry in entries]
    assert losses == pytest.approx([math.log(3)] * len(entries))
    assert {key: value for key, value in entries[-2].items() if key.startswith("bdr/")} == {
        "bdr/recorded": 120,
        "bdr/flagged": bdr.history[-1].flagged,
        "bdr/removed": 181,
        "bdr/removed_fraction": 181 / SAMPLE_COUNT,
    }


@pytest.mark.parametrize(
    "checkpoint_options",
    [{"save_strategy": "steps", "save_steps": 24}, {"save_strategy": "epoch"}],
    ids=str,
)
def test_resume_from_each_checkpoint_matches_uninterrupted_run(tmp_path, checkpoint_options):
    run = partial(run_training, bdr_options=SKIP_LEARNED, gradient_accumulation_steps=2)
    uninterrupted = run(tmp_path, **checkpoint_options)
    for checkpoint in list_checkpoints(tmp_path)[:-1]:
        assert_resumed_run_matches(run(tmp_path / "resumed", resume=checkpoint), uninterrupted)


def test_resume_from_jit_checkpoint_trains_each_sample_once(tmp_path):
    class PreemptedTrainer(RecordingTrainer):
        def compute_loss(self, *args, **kwargs):
            if len(self.batches) == 5:
                handler = signal.getsignal(signal.SIGTERM)
                handler.__self__.is_checkpoint_requested = True  # as its timer does
            return super().compute_loss(*args, **kwargs)

    preempted = make_trainer(tmp_path, PreemptedTrainer, enable_jit_checkpoint=True)
    preempted.train()
    resumed = make_trainer(tmp_path)
    resumed.train(resume_from_checkpoint=True)
    indices = get_trained_indices(preempted) + get_trained_indices(resumed)
    assert sorted(indices) == list(range(SAMPLE_COUNT))
    assert (len(preempted.batches), resumed.state.global_step) == (5, 31)


def test_checkpoint_of_plain_trainer_warns(tmp_path):
    make_trainer(tmp_path, hf.Trainer, save_strategy="epoch").train()
    trainer = make_trainer(tmp_path, num_train_epochs=2)
    with pytest.warns(UserWarning, match=r"has no fastbdr\.pt"):
        trainer.train(resume_from_checkpoint=True)
    assert sorted(get_trained_indices(trainer)) == list(range(SAMPLE_COUNT))


def test_two_ranks(tmp_path):
    run_on_two_ranks(trainer_runs.__file__, tmp_path)
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    first_epoch = [i for run, _, _ in ranks for index in run["batches"][:16] for i in index]
    assert sorted(first_epoch)[1:] == list(range(SAMPLE_COUNT))  # one index pads a shard
    assert torch.equal(ranks[0][0]["keep"], ranks[1][0]["keep"])
    for uninterrupted, resumed, (actual, expected) in ranks:
        assert uninterrupted["learning_rate"] == 0
        helpers.assert_noise_removed(uninterrupted["keep"], IS_FLIPPED)
        assert_resumed_run_matches(resumed, uninterrupted)
        torch.testing.assert_close(actual, expected)


def test_sampler_of_subclass_orders_the_epoch(tmp_path):
    class WeightedTrainer(RecordingTrainer):
        def _get_train_sampler(self, train_dataset=None):
            return WeightedRandomSampler(torch.arange(SAMPLE_COUNT) < 50, 100)

    trainer = make_trainer(tmp_path, WeightedTrainer)
    trainer.train()
    indices = get_trained_indices(trainer)
    assert len(indices) == 100
    assert max(indices) < 50


def test_bdr_factory_receives_sampling_strategy(tmp_path):
    options = {
        "bdr": partial(fastbdr.BDR, skip_learned=True),
        "train_dataset": datasets.Dataset.from_list(make_sentences()),
    }
    trainer = make_trainer(tmp_path, options=options, train_sampling_strategy="sequential")
    trainer.train()
    assert trainer.bdr.epochs_shrink
    assert get_trained_indices(trainer) == list(range(SAMPLE_COUNT))


def test_auto_find_batch_size_restarts_the_epoch(tmp_path):
    class OutOfMemoryTrainer(RecordingTrainer):
        def compute_loss(self, *args, **kwargs):
            if len(self.batches) == 3 and len(self.batches[-1]) == 10:
                self.batches.clear()
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(*args, **kwargs)

    trainer = make_trainer(tmp_path, OutOfMemoryTrainer, auto_find_batch_size=True)
    trainer.train()
    assert len(trainer.batches[0]) < 10
    assert sorted(get_trained_indices(trainer)) == list(range(SAMPLE_COUNT))


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_classification_head_records_labels_with_class_names(tmp_path, is_multi_label):
    """Without the logits, BDR would know neither the labels nor the predictions."""
    names = {0: "cat", 1: "dog", 2: "owl"}
    samples = make_sentences(lambda i: [1.0] * 3 if is_multi_label else i % 3)
    options = {"model": build_classifier(id2label=names), "train_dataset": samples}
    trainer = make_trainer(tmp_path, options=options)
    trainer.train()
    issues = trainer.bdr.get_label_issues()
    labels = [issues.class_names[index] for index in issues.label_indices]
    if is_multi_label:  # each sample's worst label, which is present and so not "not cat"
        assert set(labels) <= set(names.values())
    else:
        assert labels == [names[i % 3] for i in range(SAMPLE_COUNT)]


def test_model_init_resets_bdr(tmp_path):
    options = {"model": None, "model_init": lambda: build_classifier()}
    trainer = make_trainer(tmp_path, options=options)
    trainer.train(), trainer.train()
    assert len(trainer.bdr.history) == 1


@pytest.mark.parametrize(
    ("options", "strategy", "message"),
    [
        ({"bdr": fastbdr.BDR(5)}, "random", "bdr has 5 samples"),
        ({"train_dataset": None}, "random", "train_dataset must be indexable"),
        ({"bdr": fastbdr.BDR(SAMPLE_COUNT)}, "sequential", "must be 'random'"),
        ({}, "batch_rebalance", "got a batch sampler"),
    ],
)
def test_unsupported_configuration_raises_value_error(tmp_path, options, strategy, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path, options=options, train_sampling_strategy=strategy)


def test_replaced_loader_raises_value_error(tmp_path):
    class CustomLoaderTrainer(BDRTrainer):
        def get_train_dataloader(self):
            return hf.Trainer.get_train_dataloader(self)

    with pytest.raises(ValueError, match="must return the loader of BDRTrainer"):
        make_trainer(tmp_path, CustomLoaderTrainer).train()
