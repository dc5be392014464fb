"""An encoder-decoder that writes a Banking77 question's intent, with some answers swapped.

A case is the fraction of the answers that are swapped.
"""

import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import fastbdr
from benchmarks.quality.datasets import get_data_directory
from benchmarks.tokens.training import Metrics, train

CASES = ("0.2",)
METHODS = ("fastbdr",)


def load_questions_and_answers(count: int) -> tuple[Tensor, Tensor, int]:
    """Return Banking77's questions and the words of their intents, as ids padded with 0."""
    table = pd.read_csv(get_data_directory() / "banking77" / "train.csv").sample(
        count, random_state=0
    )
    vocabulary = {"<pad>": 0}

    def encode(texts: pd.Series, suffix: list[str]) -> Tensor:
        rows = [
            torch.tensor([vocabulary.setdefault(word, len(vocabulary)) for word in words + suffix])
            for words in texts.str.lower().str.findall("[a-z]+")
        ]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True)

    return encode(table["text"], []), encode(table["category"], ["<end>"]), len(vocabulary)


def run_case(case: str, method: str, seed: int) -> Metrics:
    questions, true_answers, vocabulary_size = load_questions_and_answers(6000)
    torch.manual_seed(seed)
    swapped = torch.randperm(len(questions))[: round(float(case) * len(questions))]
    answers = true_answers.index_copy(0, swapped, true_answers[swapped.roll(1)])
    encoder = nn.EmbeddingBag(vocabulary_size, 64, mode="sum", padding_idx=0)
    nn.init.normal_(encoder.weight, std=0.01)
    embedding, decoder = nn.Embedding(vocabulary_size, 32), nn.GRU(96, 64, batch_first=True)
    head = nn.Linear(64, vocabulary_size)
    bdr = fastbdr.BDR(len(questions), seed=seed)

    def compute_loss(index: Tensor) -> Tensor:
        target = answers[index]
        context = encoder(questions[index])[:, None].expand(-1, target.shape[1], -1)
        hidden, _ = decoder(torch.cat([embedding(F.pad(target, (1, -1))), context], 2))
        return bdr.linear_cross_entropy(hidden, head.weight, target, index, ignore_index=0)

    model = nn.ModuleList([encoder, embedding, decoder, head])
    train(model, bdr, compute_loss, epoch_count=6, batch_size=64, learning_rate=1e-2)
    auroc = roc_auc_score((answers != true_answers).any(1), bdr.scores)
    return {"AUROC": float(auroc), "removed": float((~bdr.keep).sum())}
