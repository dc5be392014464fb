"""A self-contained HTML report and a CSV export, made from plain arrays."""

from fastbdr.report.contents import Evaluation, ReportData, StepHistory, Table, TrainingRun
from fastbdr.report.csv_export import write_suspects_csv
from fastbdr.report.page import write_page
from fastbdr.report.results import SampleResults

__all__ = [
    "Evaluation",
    "ReportData",
    "SampleResults",
    "StepHistory",
    "Table",
    "TrainingRun",
    "write_page",
    "write_suspects_csv",
]
