"""The methods of `BDR` that read the results of a run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastbdr.audit.label_issues import LabelIssues
from fastbdr.policies import Assessment, SampleStats
from fastbdr.report import ReportData, write_page, write_suspects_csv
from fastbdr.report.datasets import (
    SampleSource,
    create_sample_getter,
    find_class_names,
    index_class_names,
)
from fastbdr.training.base import BDRBase
from fastbdr.training.reporting import (
    build_evaluation,
    build_label_issues,
    build_position_issues,
    build_training_run,
)
from fastbdr.training.suspects import Suspect, get_top_suspects
from fastbdr.training.token_issues import TokenIssue, get_top_token_issues


class ResultsMixin(BDRBase):
    """Masks, scores and reports. None of them changes the run."""

    @property
    def keep(self) -> Tensor:
        """A bool [sample_count] mask on the CPU, false for each removed sample."""
        return self._store.keep_mask.to("cpu", copy=True)

    @property
    def flagged(self) -> Tensor:
        """A bool [sample_count] mask on the CPU, true where the label is probably wrong.

        It covers every batch so far, and is independent of `remove`, `protect` and `exclude`.
        """
        return self._assess()[1].decision.flagged_mask.to("cpu", copy=True)

    @property
    def scores(self) -> Tensor:
        """A float32 [sample_count] ranking on the CPU, in which higher is more likely wrong.

        A sample without a score gets the lowest one.
        """
        scores = self._runner.get_scores(self._store.get_stats()).cpu()
        known_scores = scores[~scores.isnan()]
        return scores.nan_to_num(float(known_scores.min()) if len(known_scores) else 0.0)

    @property
    def converged(self) -> bool:
        """Whether the policy has finished removing."""
        return self._runner.is_converged

    def suspects(self, count: int = 20) -> list[Suspect]:
        """List the samples with the highest scores, whether removed or not.

        Args:
            count: The maximum number of samples.

        Returns:
            The samples, in descending order of score.
        """
        stats = self._store.get_stats()
        return get_top_suspects(count, self._runner.get_scores(stats), stats, self.ids)

    def get_token_issues(self, count: int = 100) -> list[TokenIssue]:
        """List the tokens or pixels with the highest scores, whether masked or not.

        Args:
            count: The maximum number of positions. A sample has at most 8, from its latest batch.

        Returns:
            The positions in descending order of score, each with the fields `index`, `position`,
            `label`, `predicted` and `score`.

        Raises:
            ValueError: `count` is negative.
        """
        stats = self._store.get_stats(self._is_audit(self._store.get_trained_row_count()))
        state = self._runner.preview_positions(stats)
        return get_top_token_issues(count, self._store.positions.get_worst_positions(), state)

    def get_label_issues(self) -> LabelIssues:
        """Collect the results of every batch so far, without changing the run.

        Returns:
            A copy of the flags, scores and suggested labels, in the order of the data set.
        """
        class_names = find_class_names(self._data, self.class_names)
        return build_label_issues(*self._assess(), self.ids, class_names)

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        title: str = "Training report",
        classes: Sequence[Any] | Mapping[int, Any] | None = None,
        images: SampleSource = None,
        test: tuple[Tensor, Tensor] | None = None,
        test_images: SampleSource = None,
        tokenizer: Any = None,
    ) -> None:
        """Write a self-contained HTML page on what was flagged and removed, and why.

        Args:
            path: The file to write.
            title: The page's heading.
            classes: The class names. By default `class_names`, or those of the data set.
            images: Images, texts or rows by index. By default the data set; False for none.
            test: A test set's logits of shape [test_count, class_count] and targets of shape
                [test_count], for its confusion matrix and largest errors.
            test_images: The test samples by index.
            tokenizer: Its `decode` turns the token ids of the samples into text.
        """
        evaluation = None if test is None else build_evaluation(test, test_images)
        positions = build_position_issues(self.get_token_issues, self._store.positions, tokenizer)
        data = replace(self.snapshot(classes, images), test=evaluation, positions=positions)
        write_page(path, data, title)

    def export_suspects(
        self,
        path: str | os.PathLike[str],
        *,
        classes: Sequence[Any] | Mapping[int, Any] | None = None,
    ) -> None:
        """Write every sample's score and labels as CSV: the removed first, then by score.

        Args:
            path: The file to write.
            classes: The class names. By default `class_names`, or those of the data set.
        """
        write_suspects_csv(path, self.snapshot(classes).issues)

    def snapshot(
        self, classes: Sequence[Any] | Mapping[int, Any] | None = None, images: SampleSource = None
    ) -> ReportData:
        """Export the run as ndarrays.

        Args:
            classes: The class names. By default `class_names`, or those of the data set.
            images: Images, texts or rows by index. By default the data set; False for none.

        Returns:
            The contents of a report.
        """
        if classes is None:
            issues = self.get_label_issues()
        else:
            issues = build_label_issues(*self._assess(), self.ids, index_class_names(classes))
        source = self._data if images is None else images
        training = build_training_run(self.policy, self.history, self._store.get_stats())
        return ReportData(issues, create_sample_getter(source, strict=images is not None), training)

    @torch.inference_mode(False)
    def _assess(self) -> tuple[SampleStats, Assessment]:
        """Return the policy's view of all batches so far, without changing any state."""
        stats = self._store.get_stats(self._is_audit(self._store.get_trained_row_count()))
        return stats, self._runner.preview(stats)
