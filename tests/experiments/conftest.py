import csv
import json
from types import SimpleNamespace

import pytest

from fastbdr.cli import main


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def read_results(output_directory):
    """Return a function that parses a run_study's output files."""

    def parse_files():
        results = json.loads(
            (output_directory / "results.json").read_text("utf-8"), parse_constant=pytest.fail
        )
        suspects = output_directory / "suspects.csv"
        lines = suspects.read_text("utf-8-sig").splitlines() if suspects.exists() else []
        return SimpleNamespace(
            complete=results["complete"],
            runs={(run["setup"], run["method"], run["seed"]): run for run in results["runs"]},
            tables={table["title"]: table for table in results["tables"]},
            page=(output_directory / "report.html").read_text("utf-8"),
            suspects=list(csv.DictReader(lines)),
        )

    return parse_files


@pytest.fixture
def run_study(output_directory, read_results):
    def run_command(command, *arguments):
        main([*command.split(), *map(str, arguments), "--out", str(output_directory)])
        return read_results()

    return run_command
