"""Under `BDRTrainer`, a token or pixel with a wrong label is masked within its sample."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from fastbdr.integrations.transformers import BDRTrainer
from tests.integrations.trainer_runs import make_arguments

SAMPLE_COUNT, CLASS_COUNT = 200, 3


class PositionClassifier(nn.Module):
    """Classifies each position by its id, and retains the gradient that reaches the embedding."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(CLASS_COUNT, CLASS_COUNT)

    def forward(self, input_ids, labels):
        self.features = self.table(input_ids)
        self.features.retain_grad()
        class_dim = 2 if labels.dim() == 2 else 1  # the layouts of tokens and of pixels
        logits = self.features.movedim(-1, class_dim).clone()
        return {"loss": F.cross_entropy(logits.movedim(class_dim, 1), labels), "logits": logits}


class GradientRecorder(hf.TrainerCallback):
    def __init__(self):
        self.has_gradient = []

    def on_step_end(self, args, state, control, model, **_):
        self.has_gradient.append(model.features.grad.any(-1))


@pytest.mark.parametrize("shape", [(16,), (4, 4)], ids=["tokens", "pixels"])
def test_only_wrong_positions_lose_their_gradient(tmp_path, shape):
    input_ids = torch.randint(CLASS_COUNT, (SAMPLE_COUNT, *shape))
    is_flipped = torch.rand(input_ids.shape) < 0.1
    labels = (input_ids + is_flipped * torch.randint(1, CLASS_COUNT, input_ids.shape)) % CLASS_COUNT
    samples = [{"input_ids": x, "labels": y} for x, y in zip(input_ids, labels, strict=True)]
    recorder = GradientRecorder()
    args = make_arguments(tmp_path, learning_rate=0.2, train_sampling_strategy="sequential")
    trainer = BDRTrainer(PositionClassifier(), args, train_dataset=samples, callbacks=[recorder])
    trainer.train()
    assert trainer.bdr.keep.all()
    assert torch.equal(torch.cat(recorder.has_gradient[-20:]), ~is_flipped)
