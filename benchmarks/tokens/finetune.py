"""Fine-tunes MiniLM as an entity tagger under the Trainer, on NoiseBench's real label errors.

python -m benchmarks.tokens.finetune [--labels crowd] [--methods plain fastbdr oracle]

noisebench.npz has a feature vector for each word and no text, so a frozen table of those vectors
replaces MiniLM's word embeddings. All its other weights are pretrained, and train.
"""

import argparse
from tempfile import TemporaryDirectory

import torch
import transformers
from torch import Tensor, nn

from benchmarks.quality.datasets import TEXT_ENCODER, load_array, load_entity_tags
from benchmarks.tokens.tags import TRAIN_SENTENCE_COUNT
from benchmarks.tokens.training import (
    IGNORE_INDEX,
    Metrics,
    format_metrics,
    measure_foreground,
    measure_issue_precision,
)
from fastbdr.integrations.transformers import BDRTrainer


def build_model() -> transformers.PreTrainedModel:
    """Return a tagger whose token ids are the indices of the words in the corpus."""
    data = load_entity_tags()
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        TEXT_ENCODER, num_labels=data.class_count
    )
    projection = nn.init.orthogonal_(torch.empty(data.x.shape[1], model.config.hidden_size))
    table = torch.cat([data.x, data.test_x]) @ projection
    table *= model.get_input_embeddings().weight.detach().std() / table.std()
    model.set_input_embeddings(nn.Embedding.from_pretrained(table))
    return model


def split_sentences(labels: Tensor) -> list[dict[str, list[int]]]:
    lengths = load_array("noisebench.npz", "sentence_length").tolist()
    sentences = torch.arange(len(labels)).split(lengths)
    return [{"input_ids": ids.tolist(), "labels": labels[ids].tolist()} for ids in sentences]


def fine_tune(method: str, label_set: str, epoch_count: int, seed: int) -> Metrics:
    true_labels, labels = (
        load_array("noisebench.npz", f"{name}_label").long() for name in ("clean", label_set)
    )
    is_wrong = labels != true_labels
    labels = labels.masked_fill(is_wrong, IGNORE_INDEX) if method == "oracle" else labels
    train_set = split_sentences(labels)[:TRAIN_SENTENCE_COUNT]
    test_set = split_sentences(true_labels)[TRAIN_SENTENCE_COUNT:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_ENCODER)
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    transformers.set_seed(seed)
    with TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            num_train_epochs=epoch_count,
            per_device_train_batch_size=32,
            learning_rate=2e-4,
            train_sampling_strategy="group_by_length",
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            seed=seed,
            save_strategy="no",
            logging_strategy="epoch",
            disable_tqdm=True,
        )
        trainer_class = BDRTrainer if method == "fastbdr" else transformers.Trainer
        trainer = trainer_class(build_model(), arguments, collator, train_set)
        trainer.train()
        logits, test_labels, _ = trainer.predict(test_set)
    is_word = test_labels != IGNORE_INDEX
    metrics = measure_foreground(torch.tensor(logits[is_word]), torch.tensor(test_labels[is_word]))
    if method == "fastbdr":
        lengths = load_array("noisebench.npz", "sentence_length").tolist()
        metrics |= measure_issue_precision(trainer.bdr, is_wrong.split(lengths))
    return metrics


def main() -> None:
    methods = "plain", "fastbdr", "oracle"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--labels", default="crowd", help="clean, expert, crowd, distant or llm")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for method in arguments.methods:
        metrics = fine_tune(method, arguments.labels, arguments.epochs, arguments.seed)
        print(f"{arguments.labels}, {method}: {format_metrics(metrics)}", flush=True)


if __name__ == "__main__":
    main()
