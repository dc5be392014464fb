import itertools
import re
import subprocess
import sys

import pytest

from fastbdr.cli import main


def test_demo_finds_flipped_labels_and_improves_accuracy(capsys):
    main(["demo"])
    output = capsys.readouterr().out.replace(",", "")
    plain, with_bdr = map(
        float, re.search(r"([\d.]+)% without BDR ([\d.]+)% with", output).groups()
    )
    assert with_bdr > plain + 1
    assert int(re.search(r"found (\d+) of the 3200", output)[1]) > 2900


def test_demo_runs_without_optional_dependencies():
    extras = ["PIL", "chardet", "huggingface_hub", "pandas", "sklearn", "torchvision", "tqdm"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({extras}));"
        "from fastbdr.cli import main; main(['demo', '--epochs', '1'])"
    )
    assert b"Test accuracy" in subprocess.check_output([sys.executable, "-c", program])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("mnist --data {}", "has no MNIST/raw directory"),
        ("letters --data {}/absent.csv", "no such file"),
        ("letters --data {}", "must be a table file, got the directory"),
        ("letters --label x", "require a table file"),
        ("letters --device abacus", "--device must be .* got abacus"),
        ("letters --device cuda:99", "--device must be .* got cuda:99"),
        ("letters --out {}/file/inside", "--out must be a writable directory"),
        ("asl --data {}/absent", "expected a directory"),
        ("asl --data {}", "one subdirectory of images for each"),
    ],
)
def test_invalid_input_exits_in_one_line_before_training(
    tmp_path, monkeypatch, capsys, command, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=message) as exit:
        main([word.format(tmp_path) for word in command.split()])
    assert "\n" not in exit.value.code
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("content", [b"", b"<html>Forbidden</html>", b"\0\0\x08\x01\0\0\1\0ab"])
def test_corrupt_mnist_is_reported(tmp_path, run_study, content):
    (tmp_path / "MNIST/raw").mkdir(parents=True)
    for name in itertools.product(["train", "t10k"], ["images-idx3-ubyte", "labels-idx1-ubyte"]):
        (tmp_path / "MNIST/raw" / "-".join(name)).write_bytes(content)
    with pytest.raises(SystemExit, match="MNIST/raw is missing, compressed or corrupt"):
        run_study("mnist --only sgd --data", tmp_path)


def test_tilde_expands_to_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.raises(SystemExit, match=r"home/absent\.csv: there is no such file"):
        main(["letters", "--out=~/out", "--data=~/absent.csv"])
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize("command", ["--help", "asl --help", "letters --noise 20"])
def test_help_and_usage_errors_do_not_import_torch(command):
    python = [sys.executable, "-X", "importtime", "-m", "fastbdr"]
    result = subprocess.run([*python, *command.split()], capture_output=True, text=True)
    assert "usage: fastbdr" in result.stdout + result.stderr
    assert not re.search(r"\| +torch$", result.stderr, re.M)


def test_info_prints_active_kernels(capsys):
    main(["info"])
    assert re.search(r"vector instructions: \w+.*CUDA kernels: ", capsys.readouterr().out, re.S)
