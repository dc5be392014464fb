"""A pretrained ResNet-18, fine-tuned through the Trainer on ASL photos with 20% flipped labels.

python -m benchmarks.finetune, with FASTBDR_DATA naming the directory that holds asl_alphabet.
"""

import tempfile

import torch
import transformers
from torchvision import datasets
from torchvision.transforms import v2

from benchmarks.quality.datasets import get_data_directory
from fastbdr.experiments.datasets import Split
from fastbdr.integrations.transformers import BDRTrainer

MODEL_NAME, CLASS_COUNT, EPOCH_COUNT = "timm/resnet18.a1_in1k", 10, 10


def load_photos():
    """The first ten letters, split 80/20 at random."""
    transform = v2.Compose(
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.45], [0.225])]
    )
    dataset = datasets.ImageFolder(get_data_directory() / "asl_alphabet", transform)
    labels = torch.tensor(dataset.targets)
    indices = (labels < CLASS_COUNT).nonzero()[:, 0]
    indices = indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))]
    parts = indices.tensor_split([len(indices) * 4 // 5])
    return Split(*(c for p in parts for c in (torch.stack([dataset[i][0] for i in p]), labels[p])))


def make_samples(inputs, labels):
    return [{"pixel_values": x, "labels": int(y)} for x, y in zip(inputs, labels, strict=True)]


def fine_tune(trainer_class, data):
    transformers.set_seed(0)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        MODEL_NAME, num_labels=CLASS_COUNT, ignore_mismatched_sizes=True
    ).to(memory_format=torch.channels_last)
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            num_train_epochs=EPOCH_COUNT,
            per_device_train_batch_size=64,
            per_device_eval_batch_size=64,
            learning_rate=1e-3,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
        )
        trainer = trainer_class(
            model, arguments, train_dataset=make_samples(data.train_inputs, data.train_labels)
        )
        trainer.train()
        logits = trainer.predict(make_samples(data.test_inputs, data.test_labels)).predictions
    accuracy = (logits.argmax(1) == data.test_labels.numpy()).mean()
    print(f"{trainer_class.__name__}: {accuracy:.1%} of {len(logits)} test photos")
    return trainer


if __name__ == "__main__":
    clean = load_photos()
    noisy = clean.with_flipped_labels(0.2, 0)
    is_flipped = noisy.train_labels != clean.train_labels
    fine_tune(transformers.Trainer, noisy)
    is_removed = ~fine_tune(BDRTrainer, noisy).bdr.keep
    found_count = (is_removed & is_flipped).sum()
    print(f"removed {is_removed.sum()}, with {found_count} of the {is_flipped.sum()} flipped")
