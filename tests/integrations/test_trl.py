from functools import partial

import datasets
import pytest
import tokenizers
import torch
import transformers as hf
import trl
from peft import LoraConfig, PromptTuningConfig

import fastbdr
from fastbdr.integrations.trl import BDRSFTTrainer
from tests.integrations.architectures import ARCHITECTURES
from tests.integrations.assertions import assert_same_training, get_recorded_losses
from tests.integrations.trainer_runs import VOCABULARY_SIZE, build_bdr, make_arguments

SEQUENCES = [[3 + (i * j + i) % 9 for j in range(3 + i % 4)] for i in range(10)]
EXCLUDED = [1, 4, 5]
SETUPS = {
    "nll": {},
    "dft": {"loss_type": "dft", "gradient_accumulation_steps": 2},
    "label_smoothing": {"label_smoothing_factor": 0.1},
    "padding_free": {"padding_free": True, "max_length": None},
    "padding_free_logits": {
        "padding_free": True,
        "max_length": None,
        "label_smoothing_factor": 0.1,
    },
    "lora_autocast": {"peft_config": LoraConfig(task_type="CAUSAL_LM"), "bf16": True},
}
FUSED_SETUPS = {
    **{name: SETUPS[name] for name in ("nll", "padding_free", "lora_autocast")},
    "packing": {"packing": True, "max_length": 12},
    "accumulation": {"gradient_accumulation_steps": 2},
    "mixture_of_experts": {"architecture": "mixtral", "router_aux_loss_coef": 0.1},
    "prompt_tuning": {
        "peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    },
}


def train(trainer_class, output_directory, sequences=SEQUENCES, resume=None, **options):
    vocabulary = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY_SIZE)}, "w1")
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), pad_token="w0", eos_token="w2"
    )
    architecture = options.pop("architecture", "llama")
    trainer_options = {key: options.pop(key) for key in ("bdr", "peft_config") & options.keys()}
    defaults = {
        "num_train_epochs": 1,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
        "train_sampling_strategy": "sequential",
        "bf16": False,
    }
    trainer = trainer_class(
        ARCHITECTURES[architecture].make_model(),
        make_arguments(output_directory, trl.SFTConfig, **defaults | options),
        train_dataset=datasets.Dataset.from_dict({"input_ids": sequences}),
        processing_class=tokenizer,
        **trainer_options,
    )
    trainer.train(resume)
    return trainer


def assert_excluded_have_no_effect(output_directory, **options):
    changed = [tokens[::-1] if i in EXCLUDED else tokens for i, tokens in enumerate(SEQUENCES)]
    assert changed != SEQUENCES
    actual, expected = (
        train(BDRSFTTrainer, output_directory, sequences, **options).model.state_dict()
        for sequences in (changed, SEQUENCES)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-7)


def assert_recorded_model_losses(bdr, sequences):
    model, rows = ARCHITECTURES["llama"].make_model(), [torch.tensor([s]) for s in sequences]
    expected = torch.stack([model(row, labels=row).loss.detach() for row in rows])
    torch.testing.assert_close(get_recorded_losses(bdr), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        SETUPS["dft"],
        SETUPS["label_smoothing"],
        SETUPS["padding_free_logits"],
        {"architecture": "gemma2"},
    ],
    ids=["dft", "label_smoothing", "padding_free_logits", "soft_capping"],
)
def test_other_losses_match_sft_trainer_exactly(tmp_path, options):
    expected = train(trl.SFTTrainer, tmp_path, **options)
    assert_same_training(train(BDRSFTTrainer, tmp_path, **options), expected)


@pytest.mark.parametrize("setup", FUSED_SETUPS)
def test_fused_loss_matches_sft_trainer(tmp_path, monkeypatch, setup):
    options = FUSED_SETUPS[setup] | {"optim": "sgd"}
    expected = train(trl.SFTTrainer, tmp_path, **options)
    monkeypatch.delattr(trl.trainer.utils, "_ChunkedLogProbFunction")  # TRL's own projection
    actual = train(BDRSFTTrainer, tmp_path, **options)
    assert_same_training(actual, expected, tolerance=1e-2 if "bf16" in options else 1e-5)


@pytest.mark.parametrize("setup", SETUPS)
def test_removed_sequences_have_no_effect(tmp_path, setup):
    bdr = partial(build_bdr, excluded=EXCLUDED)
    assert_excluded_have_no_effect(tmp_path, bdr=bdr, optim="sgd", **SETUPS[setup])


@pytest.mark.parametrize("setup", [name for name in SETUPS if "autocast" not in name])
def test_recorded_loss_is_model_loss_of_each_sequence(tmp_path, setup):
    trainer = train(BDRSFTTrainer, tmp_path, learning_rate=0.0, **SETUPS[setup])
    assert_recorded_model_losses(trainer.bdr, SEQUENCES)


def test_packing_scores_and_removes_each_sequence(tmp_path):
    options = {"packing": True, "max_length": 12, "per_device_train_batch_size": 2, "optim": "sgd"}
    trainer = train(BDRSFTTrainer, tmp_path, learning_rate=0.0, **options)
    sequences = [example["input_ids"] for example in trainer.examples]
    assert len(trainer.train_dataset) < len(SEQUENCES)
    assert sorted(sequences) == sorted(SEQUENCES)
    assert_recorded_model_losses(trainer.bdr, sequences)
    options["bdr"] = partial(build_bdr, excluded=[sequences.index(SEQUENCES[i]) for i in EXCLUDED])
    assert_excluded_have_no_effect(tmp_path, **options)


def test_packing_resumes_within_an_epoch(tmp_path):
    options = {
        "packing": True,
        "max_length": 12,
        "per_device_train_batch_size": 1,
        "num_train_epochs": 2,
        "train_sampling_strategy": "random",
    }
    expected = train(BDRSFTTrainer, tmp_path, save_strategy="steps", save_steps=3, **options)
    actual = train(BDRSFTTrainer, tmp_path, resume=str(tmp_path / "checkpoint-3"), **options)
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())
    torch.testing.assert_close(actual.bdr.scores, expected.bdr.scores)
    assert [summary.recorded for summary in actual.bdr.history] == [len(SEQUENCES)] * 2


def test_bdr_instance_with_shuffled_dataset_raises_value_error(tmp_path):
    options = {"bdr": fastbdr.BDR(len(SEQUENCES)), "train_sampling_strategy": "random"}
    with pytest.raises(ValueError, match="shuffle_dataset must be False"):
        train(BDRSFTTrainer, tmp_path, shuffle_dataset=True, **options)
