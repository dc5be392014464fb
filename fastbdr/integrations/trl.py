"""BDR under TRL's trainer for supervised fine-tuning."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fastbdr._extras import require
from fastbdr.integrations.fused_loss import fuse_loss
from fastbdr.integrations.heads import Batch
from fastbdr.integrations.trainer_loader import (
    INDEX_KEY,
    SEGMENT_IDS_KEY,
    compute_segment_ids,
    get_base_sampler,
    get_worker_options,
)
from fastbdr.integrations.transformers import BDRTrainer
from fastbdr.training import BDR
from fastbdr.training.indexing import IndexedCollator, IndexedDataset

if TYPE_CHECKING:
    from trl.trainer.sft_trainer import SFTTrainer
    from trl.trainer.utils import FusedCausalLMOutput
else:
    SFTTrainer = require("trl", "trl").SFTTrainer
    FusedCausalLMOutput = require("trl.trainer.utils", "trl").FusedCausalLMOutput


class BDRSFTTrainer(BDRTrainer, SFTTrainer):
    """A `trl.SFTTrainer` with the additions of `BDRTrainer`; every `loss_type` keeps its loss.

    Indices refer to `self.examples`: the training set after TRL has tokenised and possibly
    filtered or shuffled it. With `packing`, they are the sequences within the packed rows.

    Args:
        *args: The positional arguments of `trl.SFTTrainer`.
        bdr: As for `BDRTrainer`.
        **kwargs: The keyword arguments of `trl.SFTTrainer`.

    Raises:
        ValueError: If `bdr` is an instance although `packing` or `shuffle_dataset` is set.
    """

    examples: Any

    def get_train_dataloader(self) -> DataLoader[Any]:
        if not isinstance(self.examples, PackedExamples):
            return super().get_train_dataloader()
        # `bdr.sampler` orders examples and not rows, so the Trainer shards and resumes this one.
        template: Any = SFTTrainer.get_train_dataloader(self)
        loader: DataLoader[Any] = self.accelerator.prepare(
            DataLoader(
                IndexedDataset(template.dataset),
                template.batch_sampler.batch_size,
                sampler=get_base_sampler(template),
                collate_fn=PackedCollator(template.collate_fn, self.examples.row_offsets),
                drop_last=self.args.dataloader_drop_last,
                **get_worker_options(template),
            )
        )
        return loader

    def _has_default_loss(self) -> bool:
        arguments: Any = self.args
        return type(self).compute_loss is SFTTrainer.compute_loss and arguments.loss_type == "nll"

    @contextmanager
    def _fuse_loss(self, batch: Batch) -> Iterator[None]:
        """Replace TRL's fused head, which computes the logits twice, by the model's own loss."""
        metrics: dict[str, Tensor] = {}

        def disable_head(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
            return args, kwargs | {"fused_lm_head": False}

        def convert_outputs(_: nn.Module, __: Any, outputs: Any) -> FusedCausalLMOutput:
            mean_loss, label_mask = metrics["mean_loss"], metrics["label_mask"]
            aux_loss = outputs.get("aux_loss")
            return FusedCausalLMOutput(
                log_probs=(-mean_loss).where(label_mask, 0),  # "nll" needs only their sum
                entropy=metrics["entropy"],
                is_top1=metrics["is_correct"],
                label_mask=label_mask,
                aux_loss=aux_loss if isinstance(aux_loss, Tensor) else mean_loss.new_zeros(()),
            )

        with (
            fuse_loss(self.model, self.bdr, batch, metrics),
            self.model.register_forward_pre_hook(disable_head, with_kwargs=True),
            self.model.register_forward_hook(convert_outputs),
        ):
            yield

    def _build_bdr(self, bdr: BDR | Callable[..., BDR]) -> BDR:
        for option in "packing", "shuffle_dataset":
            if isinstance(bdr, BDR) and getattr(self.args, option):
                raise ValueError(
                    f"{option} must be False when bdr is an instance, because it reorders the "
                    "samples; pass bdr=functools.partial(BDR, ...) instead"
                )
        self.examples = self.train_dataset
        if isinstance(bdr, BDR) or "seq_lengths" not in getattr(self.examples, "column_names", ()):
            return super()._build_bdr(bdr)
        self.examples = PackedExamples(self.train_dataset)
        return bdr(self.examples, seed=self._get_data_seed(), sampler=None)


class PackedExamples(Dataset[dict[str, Any]]):
    """The sequences within the rows of a packed data set, in the order of the rows.

    Attributes:
        row_offsets: The index of each row's first sequence, followed by the number of all.
    """

    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self.row_offsets = [0, *accumulate(map(len, rows["seq_lengths"]))]

    def __len__(self) -> int:
        return self.row_offsets[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        row_index = bisect_right(self.row_offsets, index) - 1
        row, position = self._rows[row_index], index - self.row_offsets[row_index]
        start = sum(row["seq_lengths"][:position])
        stop = start + row["seq_lengths"][position]
        return {key: row[key][start:stop] for key in ("input_ids", "labels") if key in row}


@dataclass(frozen=True)
class PackedCollator:
    """Adds the indices of the sequences within packed rows to a batch, and their segment ids."""

    collate: Callable[[list[Any]], Any]
    row_offsets: list[int]

    def __call__(self, indexed_rows: list[Any]) -> dict[str, Any]:
        row_indices, batch = IndexedCollator(self.collate)(indexed_rows)
        index = [torch.arange(*self.row_offsets[row : row + 2]) for row in row_indices.tolist()]
        lengths = [row["seq_lengths"] for _, row in indexed_rows]
        segment_ids = compute_segment_ids(lengths, batch["input_ids"])
        return {**batch, INDEX_KEY: torch.cat(index), SEGMENT_IDS_KEY: segment_ids}
