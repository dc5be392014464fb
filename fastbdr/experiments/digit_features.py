"""Features of 28×28 digits on which a k-NN is more accurate than on the pixels.

Each function takes [N, 28, 28] or [N, 1, 28, 28] images, light on dark at any intensity scale, and
returns float32 [N, features].
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_IMAGE_SIZE = 28
_ORIENTATION_COUNT = 8
_CELLS_PER_SIDE = 5
_CHUNK_SIZE = 512


def compute_deskewed_pixels(images: Tensor) -> Tensor:
    """Return the 784 pixels after moment-based deskewing."""
    return torch.cat([_deskew_images(chunk).flatten(1) for chunk in images.split(_CHUNK_SIZE)])


def compute_gradient_histograms(images: Tensor) -> Tensor:
    """Return 200 histogram-of-oriented-gradients (HOG) features: 8 orientations on a 5×5 grid."""
    return torch.cat(
        [_compute_histograms(_deskew_images(chunk)) for chunk in images.split(_CHUNK_SIZE)]
    )


def _deskew_images(images: Tensor) -> Tensor:
    """Center the center of mass, and shear so that the x-y covariance is zero."""
    intensity = images.reshape(-1, _IMAGE_SIZE, _IMAGE_SIZE).float()
    intensity = intensity - intensity.amin((1, 2), keepdim=True)
    mass = intensity / intensity.sum((1, 2), keepdim=True).clamp(min=1e-12)
    coordinates = torch.linspace(-1, 1, _IMAGE_SIZE, device=intensity.device)
    center_x, center_y = mass.sum(1) @ coordinates, mass.sum(2) @ coordinates
    x, y = coordinates - center_x[:, None], coordinates - center_y[:, None]
    covariance = torch.einsum("nyx,ny,nx->n", mass, y, x)
    skew = covariance / (mass.sum(2) * y.square()).sum(1).clamp(min=1e-6)

    source_x = coordinates + skew[:, None, None] * coordinates[:, None] + center_x[:, None, None]
    source_y = (coordinates[:, None] + center_y[:, None, None]).expand_as(source_x)
    return F.grid_sample(
        intensity[:, None], torch.stack([source_x, source_y], -1), align_corners=True
    )


def _compute_histograms(images: Tensor) -> Tensor:
    padded = F.pad(images, (1, 1, 1, 1))
    grad_x = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    grad_y = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    magnitude = torch.hypot(grad_x, grad_y)

    # Linear interpolation between the two adjacent orientation bins.
    orientation = torch.atan2(grad_y, grad_x) * (_ORIENTATION_COUNT / (2 * math.pi))
    lower_bin = orientation.floor()
    upper_weight = magnitude * (orientation - lower_bin)
    planes = images.new_zeros(len(images), _ORIENTATION_COUNT, _IMAGE_SIZE, _IMAGE_SIZE)
    planes.scatter_(1, lower_bin.long() % _ORIENTATION_COUNT, magnitude - upper_weight)
    planes.scatter_(1, (lower_bin.long() + 1) % _ORIENTATION_COUNT, upper_weight)

    # Overlapping Gaussian windows make the features robust to small translations.
    centers = torch.linspace(5, _IMAGE_SIZE - 6, _CELLS_PER_SIDE, device=images.device)
    offsets = torch.arange(_IMAGE_SIZE, device=images.device) - centers[:, None]
    pooling = torch.exp(-0.5 * (offsets / 2).square())
    return F.normalize((pooling @ (planes @ pooling.T)).flatten(1).sqrt())
