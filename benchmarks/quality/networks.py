"""The benchmark's networks. Each builder takes the input's last dimension and the output count."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.quality.datasets import TEXT_ENCODER
from fastbdr.experiments.models import make_dong_cnn


def build_mlp(
    input_count: int, output_count: int, widths: tuple[int, ...] = (128,), dropout: float = 0.0
) -> nn.Module:
    layers: list[nn.Module] = []
    for sizes in pairwise((input_count, *widths)):
        layers += [nn.Linear(*sizes), nn.ReLU()]
    if dropout:
        layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(widths[-1], output_count))


def build_mnist_cnn(_: int, output_count: int) -> nn.Module:
    """Return Dong's network with `output_count` outputs."""
    network = make_dong_cnn()
    network[-1] = nn.Linear(network[-1].in_features, output_count)
    return network


class RandomCropAndFlip(nn.Module):
    """In training, shifts each batch by up to 4 pixels and mirrors half of its images."""

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return images
        top, left = torch.randint(9, (2,)).tolist()
        height, width = images.shape[2:]
        images = F.pad(images, (4,) * 4, "reflect")[..., top : top + height, left : left + width]
        is_mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        return images.flip(3).where(is_mirrored, images)


def build_cifar_cnn(_: int, output_count: int) -> nn.Module:
    layers: list[nn.Module] = [RandomCropAndFlip()]
    for inputs, outputs in pairwise((3, 32, 64, 128, 128)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, output_count))
    return network.to(memory_format=torch.channels_last)


class TextClassifier(nn.Module):
    """A pretrained encoder, mean pooling and a new linear head. Token id 0 is padding."""

    def __init__(self, _: int, output_count: int) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(TEXT_ENCODER, dtype=torch.float32).train()
        width = self.encoder.config.hidden_size
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, output_count))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens[:, : int(tokens.count_nonzero(1).max())]
        mask = tokens > 0
        states = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
