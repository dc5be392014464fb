"""Trainer runs for test_transformers.py. As a script, it is one of two ranks."""

import sys
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import fastbdr
from fastbdr.integrations.trainer_loader import INDEX_KEY
from fastbdr.integrations.transformers import BDRTrainer

SAMPLE_COUNT, VOCABULARY_SIZE = 301, 12
TINY_CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "pad_token_id": 0,
}
IS_FLIPPED = torch.arange(SAMPLE_COUNT) % 10 == 3


def build_model(model, config, **options):
    torch.manual_seed(0)
    return model(config(**TINY_CONFIG | options))


def build_classifier(**options):
    options = {"num_labels": 3, "initializer_range": 0.3} | options
    return build_model(
        transformers.BertForSequenceClassification, transformers.BertConfig, **options
    )


def make_sentences(label=lambda i: (i + int(IS_FLIPPED[i])) % 3):
    """A sentence repeats its class's word. The model has no use for the `source` column."""
    return [
        {"input_ids": [i % 3 + 1] * (2 + i % 4), "labels": label(i), "source": "forum"}
        for i in range(SAMPLE_COUNT)
    ]


def collate_with_padding(samples):
    assert all(sample.keys() <= {"input_ids", "labels"} for sample in samples)
    tokens = pad_sequence([torch.tensor(s["input_ids"]) for s in samples], batch_first=True)
    labels = tokens.where(tokens > 0, -100)
    if "labels" in samples[0]:
        labels = torch.tensor([sample["labels"] for sample in samples])
    return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": labels}


def make_arguments(output_directory, arguments_class=transformers.TrainingArguments, **options):
    defaults = {
        "num_train_epochs": 6,
        "per_device_train_batch_size": 10,
        "learning_rate": 0.02,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return arguments_class(str(output_directory), **defaults | options)


def build_bdr(dataset, excluded=(), **options):
    """Return a BDR that removes the `excluded` samples, or else none."""
    bdr = fastbdr.BDR(dataset, remove=bool(excluded), **options)
    bdr.exclude(list(excluded))
    return bdr


class RecordingTrainer(BDRTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches = []

    def training_step(self, model, inputs, *args, **kwargs):
        self.batches.append(inputs[INDEX_KEY].tolist())
        return super().training_step(model, inputs, *args, **kwargs)


def run_training(output_directory, bdr_options, resume=None, **options):
    args, data = make_arguments(output_directory, **options), make_sentences()
    bdr = fastbdr.BDR(data, seed=0, **bdr_options) if bdr_options else None
    trainer = RecordingTrainer(
        build_classifier(), args, collate_with_padding, data, data[:20], bdr=bdr
    )
    trainer.train(resume and str(resume))
    return {
        "batches": trainer.batches,
        "keep": trainer.bdr.keep,
        "removed_counts": [entry.removed for entry in trainer.bdr.history],
        "weight": trainer.model.classifier.weight.detach(),
        "learning_rate": trainer.lr_scheduler.get_last_lr()[0],
        "steps": (trainer.state.global_step, trainer.state.max_steps),
        "logs": trainer.state.log_history,
    }


def list_checkpoints(output_directory):
    return sorted(
        output_directory.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1])
    )


def train_two_steps(trainer_class, output_directory, **options):
    """Return the parameters after two steps on the first samples, without dropout."""
    options |= {"max_steps": 2, "optim": "sgd", "train_sampling_strategy": "sequential"}
    model = build_classifier(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    args = make_arguments(output_directory, gradient_accumulation_steps=2, **options)
    trainer_class(model, args, collate_with_padding, make_sentences()).train()
    return model.state_dict()


if __name__ == "__main__":
    output_directory, bdr_options = Path(sys.argv[1]), {"skip_learned": True}
    options = {"ddp_backend": "gloo", "ddp_find_unused_parameters": True}  # clones the outputs
    uninterrupted = run_training(
        output_directory, bdr_options, save_strategy="steps", save_steps=37, **options
    )
    resumed = run_training(
        output_directory / "resumed", bdr_options, list_checkpoints(output_directory)[0], **options
    )
    parameters = [
        train_two_steps(trainer_class, output_directory, **options)
        for trainer_class in (BDRTrainer, transformers.Trainer)
    ]
    torch.save(
        (uninterrupted, resumed, parameters),
        output_directory / f"{torch.distributed.get_rank()}.pt",
    )
