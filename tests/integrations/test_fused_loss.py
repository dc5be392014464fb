"""Which causal models train through `bdr.linear_cross_entropy`."""

from functools import partial

import pytest
import torch
import transformers as hf

from fastbdr.integrations.transformers import BDRTrainer
from tests.integrations.architectures import ARCHITECTURES, DECODER, LLAMA, configure
from tests.integrations.assertions import assert_same_training, get_recorded_losses
from tests.integrations.trainer_runs import build_bdr, collate_with_padding, make_arguments

OPTIONS = {"max_steps": 2, "per_device_train_batch_size": 5, "optim": "sgd", "logging_steps": 1}


def build_with_hook(select_module, hook):
    model = LLAMA()
    select_module(model).register_forward_hook(hook)
    return model


def add_z_loss(_, __, outputs):
    return {**outputs, "loss": outputs.loss + outputs.logits.logsumexp(-1).square().mean()}


MODELS = {
    **{
        name: (ARCHITECTURES[name].build_model, name not in ("gemma2", "bart_decoder"))
        for name in (
            "llama",
            "gpt2",
            "mixtral",
            "llama_lora",
            "llama_prompt_tuning",
            "gemma2",
            "bart_decoder",
        )
    },
    "bias": (configure(hf.PhiForCausalLM, **DECODER), True),
    "scaled_logits": (configure(hf.GraniteForCausalLM, logits_scaling=2.0, **DECODER), False),
    "scaled_in_place": (
        partial(build_with_hook, lambda model: model.lm_head, lambda _, __, logits: logits.mul_(2)),
        False,
    ),
    "z_loss": (partial(build_with_hook, lambda model: model, add_z_loss), False),
}


def train(
    trainer_class, output_directory, build_model, samples, collator=None, bdr=None, **options
):
    """Return the trainer, and how many logits the last step computed outside the fused loss."""
    torch.manual_seed(0)
    model, logit_counts = build_model(), []
    model.get_output_embeddings().register_forward_hook(
        lambda _, __, logits: logit_counts.append(logits.numel())
    )
    args = make_arguments(
        output_directory, train_sampling_strategy="sequential", **OPTIONS | options
    )
    trainer = trainer_class(model, args, collator, samples, **({"bdr": bdr} if bdr else {}))
    trainer.train()
    return trainer, logit_counts[-1]


@pytest.mark.parametrize("name", MODELS)
def test_loss_is_fused_only_if_it_stays_the_same(tmp_path, name):
    build_model, is_fused = MODELS[name]
    samples = ARCHITECTURES["llama"].make_samples()
    expected, _ = train(hf.Trainer, tmp_path, build_model, samples)
    actual, logit_count = train(BDRTrainer, tmp_path, build_model, samples)
    assert (logit_count == 0) == is_fused
    assert_same_training(actual, expected, tolerance=1e-5 if is_fused else 0)
    assert actual.predict(samples).metrics["test_loss"] == pytest.approx(
        expected.predict(samples).metrics["test_loss"], rel=1e-5
    )


def test_padding_free_batch_matches_padded_batch(tmp_path):
    samples = [{"input_ids": torch.randint(3, 12, (3 + i % 4,)).tolist()} for i in range(10)]
    options = {"bdr": partial(build_bdr, excluded=[1, 7]), "samples": samples}
    flat, logit_count = train(
        BDRTrainer, tmp_path, LLAMA, collator=hf.DataCollatorWithFlattening(), **options
    )
    padded, _ = train(BDRTrainer, tmp_path, LLAMA, collator=collate_with_padding, **options)
    assert logit_count == 0
    assert_same_training(flat, padded, tolerance=1e-5)
    torch.testing.assert_close(get_recorded_losses(flat.bdr), get_recorded_losses(padded.bdr))


def test_micro_batch_without_labels_adds_no_loss(tmp_path):
    samples = ARCHITECTURES["llama"].make_samples()
    for sample in samples[:5]:
        sample["labels"] = torch.full_like(torch.as_tensor(sample["labels"]), -100)
    expected, actual = (
        train(trainer_class, tmp_path, LLAMA, samples, gradient_accumulation_steps=2)[0]
        for trainer_class in (hf.Trainer, BDRTrainer)
    )
    assert_same_training(actual, expected, tolerance=1e-5)
