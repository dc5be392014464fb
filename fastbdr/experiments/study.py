"""Runs a study's trials, and writes results.json, report.html and suspects.csv."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastbdr.audit.output import archive_results
from fastbdr.experiments.comparison import Comparison, Trial, compute_removal_metrics, format_table
from fastbdr.experiments.datasets import Split, UserDataset
from fastbdr.experiments.settings import AUTO, Method, Settings
from fastbdr.experiments.training import EpochMetrics, predict_logits, train_epochs
from fastbdr.ops.info import build_info
from fastbdr.report import Evaluation, ReportData, Table, write_page, write_suspects_csv
from fastbdr.report.contents import SampleGetter, get_no_sample
from fastbdr.report.files import open_atomic
from fastbdr.training import BDR, Plateau
from fastbdr.training.reporting import build_evaluation

type OptimizerFactory = Callable[[Iterable[Tensor]], Optimizer]

_RESULTS_FILE, _REPORT_FILE, _SUSPECTS_FILE = "results.json", "report.html", "suspects.csv"


@dataclass(frozen=True)
class TrainConfig:
    """The model and hyperparameters of a trial, excluding the policy."""

    name: str
    make_model: Callable[[Split], nn.Module]
    make_optimizer: OptimizerFactory
    epoch_count: int
    batch_size: int
    early_stopping: bool = False  # on a validation-accuracy plateau
    measure_train_accuracy: bool = False  # after the last epoch


@dataclass(frozen=True)
class DisplayMetadata:
    """The class names, sample ids and images that the report shows."""

    class_names: Sequence[str] = ()
    ids: Sequence[str] | None = None
    get_image: SampleGetter = get_no_sample
    get_test_image: SampleGetter = get_no_sample


class Study:
    """Runs trials. The report has tables of all of them, and the samples of the primary one."""

    def __init__(
        self,
        title: str,
        settings: Settings,
        metadata: DisplayMetadata,
        make_tables: Callable[[Comparison], list[Table]],
        data_description: str,
        log_interval: int = 10,
    ) -> None:
        self.title, self.settings, self.metadata = title, settings, metadata
        self.notes = [data_description]
        if settings.noise_rate:
            percent = 100 * settings.noise_rate
            self.notes.append(f"{percent:g}% of the training labels were flipped.")
        if settings.quick:
            self.notes.append("With --quick, the results are not comparable with published ones.")
        self._make_tables, self._log_interval = make_tables, log_interval
        self._trials: list[Trial] = []
        self._primary_run: tuple[Trial, BDR] | None = None
        self._evaluation: Evaluation | None = None

    @contextmanager
    def record_results(self) -> Iterator[None]:
        """Print and save the results when the block exits, also on an exception or interrupt."""
        file_names = _RESULTS_FILE, _REPORT_FILE, _SUSPECTS_FILE
        archive_results(self.settings.output_directory, file_names)
        print(f"{self.title}. {' '.join(self.notes)}\n", flush=True)
        complete = False
        try:
            yield
            complete = True
        finally:
            if self._trials:
                self._write_outputs(complete)

    def compare_methods(
        self, config: TrainConfig, methods: Sequence[Method], data: Split, seed: int
    ) -> None:
        """Run one trial per method. The report shows the primary method's first trial."""
        for method in methods:
            is_primary = method == _select_primary_method(methods) or len(methods) == 1
            model = self._run_trial(config, method, data, seed, is_primary=is_primary)
            if is_primary and self._evaluation is None:
                self._evaluation = self._evaluate_model(model, data)
                self.notes.append(f"The test set is shown for “{config.name}, {method.name}”.")

    def score_all_samples(
        self, config: TrainConfig, methods: Sequence[Method], data: UserDataset
    ) -> None:
        """Train on every sample, so that those that the comparison holds out also get a score."""
        config = replace(
            config, name="all samples", early_stopping=False, measure_train_accuracy=False
        )
        method, seed = _select_primary_method(methods), self.settings.seeds[0]
        self._run_trial(config, method, data.as_training_set(), seed, is_primary=True)

    def add_trial(self, trial: Trial) -> None:
        """Save a trial that was run outside this class."""
        self._trials.append(trial)
        self._write_json(complete=False)

    def _run_trial(
        self, config: TrainConfig, method: Method, clean: Split, seed: int, *, is_primary: bool
    ) -> nn.Module:
        data = clean.with_flipped_labels(self.settings.noise_rate, seed)
        flipped = data.train_labels != clean.train_labels
        torch.manual_seed(seed)
        model = config.make_model(data).to(self.settings.device)
        data = data.to(self.settings.device)
        bdr = method.make_bdr(len(flipped), seed)
        trial = Trial(config.name, method.name, seed)
        for metrics in train_epochs(
            model,
            config.make_optimizer(model.parameters()),
            data,
            epoch_count=config.epoch_count,
            batch_size=config.batch_size,
            seed=seed,
            bdr=bdr,
            early_stopping=Plateau() if config.early_stopping else None,
        ):
            trial.epochs.append(asdict(metrics) | _get_step_metrics(bdr))
            if metrics.epoch == 1:
                self._trials.append(trial)
                if bdr and is_primary and self._primary_run is None:
                    self._primary_run = trial, bdr
                    self.notes.append(f"The samples are shown for “{trial.setup}, {method.name}”.")
            if metrics.epoch % self._log_interval == 0:
                _print_progress(trial, metrics)
        if metrics.epoch % self._log_interval:
            _print_progress(trial, metrics)
        keep = bdr.keep if bdr else torch.ones_like(flipped)
        extra_metrics = compute_removal_metrics(keep.numpy(), flipped.numpy())
        if config.measure_train_accuracy:
            extra_metrics |= _measure_train_accuracy(model, data, keep)
        trial.finish(extra_metrics)
        self._write_json(complete=False)
        return model

    def _evaluate_model(self, model: nn.Module, data: Split) -> Evaluation:
        logits = predict_logits(model, data.test_inputs.to(self.settings.device))
        evaluation, metadata = build_evaluation((logits, data.test_labels)), self.metadata
        if data.test_indices is None:
            return replace(evaluation, get_sample=metadata.get_test_image)
        indices = data.test_indices.numpy()
        return replace(evaluation, index=indices, ids=metadata.ids, get_sample=metadata.get_image)

    def _make_report_data(self, trial: Trial, bdr: BDR) -> ReportData:
        run = bdr.snapshot(self.metadata.class_names)
        assert run.training is not None
        accuracy = {
            **run.training.history.accuracy,
            "test": np.array(trial.get_epoch_values("accuracy")),
            "validation": np.array(trial.get_epoch_values("validation_accuracy")),
        }
        seconds = np.array(trial.get_epoch_values("training_seconds"))
        history = replace(run.training.history, accuracy=accuracy, seconds=seconds)
        return ReportData(
            issues=replace(run.issues, ids=self.metadata.ids),
            get_sample=self.metadata.get_image,
            training=replace(run.training, history=history),
            test=self._evaluation,
        )

    def _write_outputs(self, complete: bool) -> None:
        if not complete:
            self.notes.append("The study was interrupted, and the tables hold its finished runs.")
        tables = [table for table in self._make_tables(Comparison(self._trials)) if table.rows]
        self._write_json(complete, tables)
        run = self._make_report_data(*self._primary_run) if self._primary_run else None
        directory = self.settings.output_directory
        write_page(directory / _REPORT_FILE, run, self.title, self.notes, tables)
        if run:
            write_suspects_csv(directory / _SUSPECTS_FILE, run.issues)
        for table in tables:
            print(f"\n{format_table(table)}")
        file_names = f"{_RESULTS_FILE}, {_REPORT_FILE}" + (f", {_SUSPECTS_FILE}" if run else "")
        subject = "The results" if complete else "Interrupted. The partial results"
        print(f"\n{subject} are in {directory}: {file_names}")

    def _write_json(self, complete: bool, tables: Sequence[Table] = ()) -> None:
        results = {
            "study": self.title,
            "complete": complete,
            "settings": asdict(self.settings),
            "build": build_info(),
            "notes": self.notes,
            "tables": [asdict(table) for table in tables],
            "runs": [vars(trial) for trial in self._trials],
        }
        with open_atomic(self.settings.output_directory / _RESULTS_FILE) as file:
            file.write(json.dumps(_replace_non_finite(results), default=str, ensure_ascii=False))


def _select_primary_method(methods: Sequence[Method]) -> Method:
    return AUTO if AUTO in methods or len(methods) == 1 else methods[-1]


def _get_step_metrics(bdr: BDR | None) -> dict[str, Any]:
    if bdr is None:
        return {"removed": 0}
    summary = bdr.history[-1]
    return {
        "removed": summary.removed,
        "variance": summary.variance,
        "normalized_variance": summary.normalized_variance,
        "histogram": summary.histogram.tolist(),
    }


def _measure_train_accuracy(model: nn.Module, data: Split, keep: Tensor) -> dict[str, float]:
    predictions = predict_logits(model, data.train_inputs).argmax(1)
    correct = (predictions == data.train_labels).cpu().double()
    return {
        "accuracy_on_all": float(correct.mean()),
        "accuracy_on_kept": float(correct[keep].mean()),
    }


def _print_progress(trial: Trial, metrics: EpochMetrics) -> None:
    line = (
        f"seed {trial.seed}, {trial.setup}, {trial.method}: epoch {metrics.epoch:3}"
        f"{metrics.training_seconds:7.2f} s  {metrics.samples_seen:,} samples"
        f"  {trial.epochs[-1]['removed']:,} removed"
    )
    if not math.isnan(metrics.accuracy):
        milliseconds = metrics.inference_seconds_per_sample * 1e3
        line += f"  inference {milliseconds:.4f} ms per sample  accuracy {metrics.accuracy:.2%}"
    print(line, flush=True)


def _replace_non_finite(value: Any) -> Any:
    """Recursively replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, Mapping):
        return {key: _replace_non_finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
