import signal
import subprocess
import sys
from statistics import fmean, stdev

import numpy as np
import pytest


def test_quick_study_reports_mean_std_and_published_value(run_study):
    results = run_study("letters --quick --seeds 2 --noise 0.2 --only fixed")
    table = results.tables["5 epochs"]
    assert table["columns"] == ["", "published", "plain", "every 2", "Auto"]
    plain = [
        100 * results.runs["50 units, dropout", "plain", s]["metrics"]["accuracy"] for s in (0, 1)
    ]
    assert table["rows"][0][1:3] == ["78.59 with BDR", f"{fmean(plain):.2f} ± {stdev(plain):.2f}"]
    periodic = results.runs["200 units", "every 2", 0]
    seen = [epoch["samples_seen"] for epoch in periodic["epochs"]]
    assert 16_000 == seen[0] == seen[1] > seen[2] == seen[3] > seen[4]
    assert periodic["metrics"]["precision"] > 0.7
    assert len(results.suspects) == 16_000
    assert "of 2,000 wrong" in results.page


@pytest.fixture
def table_path(tmp_path):
    """Three well-separated classes, sorted, with every 20th row mislabelled."""
    true_labels = np.arange(600) // 200
    points = np.random.default_rng(0).normal(size=(600, 3)) + 6 * np.eye(3)[true_labels]
    labels = np.where(np.arange(600) % 20 == 0, (true_labels + 1) % 3, true_labels)
    rows = [
        f"{x:.2f},{y:.2f},{1000 * z:.0f},k{k}" for (x, y, z), k in zip(points, labels, strict=True)
    ]
    (tmp_path / "own.csv").write_text("\n".join(["x,y,z,kind", *rows]))
    return tmp_path / "own.csv"


def test_user_table_scores_every_row(run_study, table_path):
    results = run_study(
        "letters --seeds 1 --epochs 10 --only fixed --label kind --data", table_path
    )
    assert {row["id"] for row in results.suspects if row["score"]} == {
        f"row {number}" for number in range(2, 602)
    }
    assert {row["id"] for row in results.suspects[:30]} == {f"row {n}" for n in range(2, 602, 20)}
    assert results.runs["200 units", "Auto", 0]["metrics"]["accuracy"] > 0.85
    assert "published" not in results.page


def test_second_study_archives_previous_results(run_study, table_path, output_directory):
    command = "letters --seeds 1 --epochs 1 --only fixed --policy none"
    run_study(command, "--data", table_path)
    first = {file.name: file.read_bytes() for file in output_directory.iterdir()}
    for _ in range(2):
        assert run_study(command).suspects == []
    assert {
        file.name: file.read_bytes() for file in (output_directory / "earlier/1").iterdir()
    } == first
    assert (output_directory / "earlier/2/results.json").exists()


def test_early_stopping_ends_run(run_study, table_path):
    results = run_study("letters --seeds 1 --only halted --policy none --data", table_path)
    assert 10 < results.runs["200 units, halted", "plain", 0]["metrics"]["epochs"] < 50


def test_sigint_saves_partial_results(output_directory, read_results):
    command = [
        "-m",
        "fastbdr",
        "letters",
        "--quick",
        "--seeds",
        "99",
        "--out",
        str(output_directory),
    ]
    with subprocess.Popen(
        [sys.executable, *command],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    ) as process:
        next(line for line in process.stdout if b"200 units, dropout, plain" in line)
        process.send_signal(signal.SIGINT)
        assert b"Interrupted" in process.communicate()[0]
    results = read_results()
    assert (process.returncode, results.complete) == (130, False)
    assert results.runs["50 units, dropout", "Auto", 0]["metrics"]["epochs"] == 5
    assert "was interrupted" in results.page
