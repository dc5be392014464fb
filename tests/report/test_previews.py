import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset

from fastbdr.report.datasets import create_sample_getter, find_class_names
from fastbdr.report.previews import preview_sample


@pytest.mark.parametrize(
    "sample",
    [
        torch.randn(1, 28, 28).bfloat16(),
        np.zeros((300, 200, 3), np.uint8),
        {"label": 3, "pixel_values": torch.full((3, 9, 9), torch.nan)},
        (Image.new("P", (20, 20)), 1),
        Image.new("I;16", (20, 20)),
    ],
)
def test_image_sample_has_thumbnail(sample):
    image_url, fields = preview_sample(sample)
    assert image_url.startswith("data:image/")
    assert fields == {}


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("word\n" * 1000 + ".", {"text": "word\n" * 1000 + "."}),
        (("premise", "hypothesis", 1), {"text": "premise", "text 2": "hypothesis"}),
        ({"text": "a", "input_ids": [1, 2], "label": torch.tensor(3)}, {"text": "a", "label": "3"}),
        ((torch.tensor([0.1, 2.0]), torch.tensor(1)), {"x0": "0.1", "x1": "2"}),
        ({"age": np.nan, "city": None, 7: True}, {"age": "", "city": "", "7": "True"}),
        ((torch.randn(784), 1), {}),
        (torch.randn(64, 9, 9), {}),
        (None, {}),
    ],
)
def test_other_samples_have_text_fields(sample, expected):
    assert preview_sample(sample) == (None, expected)


def test_path_is_opened_and_string_is_not(tmp_path):
    path = tmp_path / "image.jpg"
    with pytest.warns(UserWarning, match="lacks an image"):
        assert preview_sample(path) == (None, {})
    Image.new("RGB", (500, 300)).save(path)
    assert preview_sample(path)[0].startswith("data:image/jpeg")
    assert preview_sample(str(path)) == (None, {"text": str(path)})


def test_pandas_rows_are_read_by_position():
    frame = pd.DataFrame({"id": [2**60, 1], "weight": [0.5, 1.5]}, index=[1, 0])
    assert preview_sample(create_sample_getter(frame)(0))[1] == {"id": str(2**60), "weight": "0.5"}
    assert create_sample_getter(frame["weight"])(0) == 0.5


def test_class_names_come_from_hugging_face_features():
    features = datasets.Features(label=datasets.ClassLabel(names=["no", "yes"]))
    dataset = datasets.Dataset.from_dict({"label": [0, 1]}, features)
    for source in dataset, Subset(dataset, [0]), dataset["label"]:
        assert find_class_names(source) == {0: "no", 1: "yes"}
    assert find_class_names(dataset, {0: "LABEL_0", 1: "LABEL_1"}) == {0: "no", 1: "yes"}
    assert find_class_names(dataset, {0: "bad", 1: "good"}) == {0: "bad", 1: "good"}
