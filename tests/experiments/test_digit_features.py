import pytest
import torch

from fastbdr import ClusterTreeClassifier
from fastbdr.experiments.datasets import load_mnist
from fastbdr.experiments.digit_features import compute_deskewed_pixels, compute_gradient_histograms


def make_stroke(skew):
    y, x = torch.meshgrid(torch.arange(28.0) - 13.5, torch.arange(28.0) - 13.5, indexing="ij")
    return (torch.exp(-((x - skew * y) ** 2) / 8) * (y.abs() < 9))[None]


def test_deskewing_removes_shear():
    torch.testing.assert_close(
        compute_deskewed_pixels(make_stroke(0.5)), make_stroke(0).flatten(1), atol=0.05, rtol=0
    )


def test_histograms_are_invariant_to_intensity_scale():
    image = make_stroke(0.3)
    features = compute_gradient_histograms(image)
    assert features.shape == (1, 200)
    torch.testing.assert_close(
        compute_gradient_histograms(255 * image - 33), features, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("compute_features", [compute_deskewed_pixels, compute_gradient_histograms])
def test_blank_image_gives_zero_features(compute_features):
    assert not compute_features(torch.zeros(2, 1, 28, 28, dtype=torch.uint8)).any()


def test_histograms_reach_98_percent_with_6000_training_images(data_directory):
    mnist = load_mnist(data_directory)
    x, y = compute_gradient_histograms(mnist.train_inputs[:6000]), mnist.train_labels[:6000]
    tree = ClusterTreeClassifier().fit(x, y)
    assert tree.score(compute_gradient_histograms(mnist.test_inputs), mnist.test_labels) > 0.98
