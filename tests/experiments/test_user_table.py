import pytest
import torch

from fastbdr.audit.tables.base import ReadOptions
from fastbdr.experiments.user_table import load_table_dataset


@pytest.fixture
def dataset(tmp_path):
    rows = [f"{i % 5}.5,{(i * 7) % 11},{10 if i % 3 else 9}" for i in range(30)]
    (tmp_path / "table.csv").write_text("\n".join(["length,width,kind", "", *rows, "2.5,2,rare"]))
    return load_table_dataset(tmp_path / "table.csv", ReadOptions(label="kind"), [], "cpu")[0]


def test_table_is_standardized_and_classes_are_sorted_by_value(dataset):
    assert dataset.class_names == ["9", "10", "rare"]
    assert dataset.labels[:4].tolist() == [0, 1, 1, 0]
    assert dataset.ids[:2] == ["row 3", "row 4"]
    torch.testing.assert_close(dataset.inputs[:5, 0], (torch.arange(5) - 2) / (60 / 31) ** 0.5)


def test_split_is_stratified(dataset):
    split = dataset.split(seed=0)
    assert split.train_labels.bincount().tolist() == [8, 16, 1]
    assert split.test_labels.tolist() == split.validation_labels.tolist() == [0, 1, 1]
    assert torch.equal(dataset.inputs[split.test_indices], split.test_inputs)
    inputs = torch.cat([split.train_inputs, split.validation_inputs, split.test_inputs])
    assert sorted(inputs.tolist()) == sorted(dataset.inputs.tolist())
    assert not torch.equal(split.test_indices, dataset.split(seed=1).test_indices)
