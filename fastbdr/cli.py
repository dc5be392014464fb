"""The `fastbdr` command. torch is imported lazily, so `--help` is fast."""

import argparse
import io
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

lazy import torch

from fastbdr._extras import require
from fastbdr.errors import InputError
from fastbdr.ops.devices import get_cuda_unavailable_reason
from fastbdr.ops.info import build_info
lazy from fastbdr.audit.tables.base import ReadOptions
lazy from fastbdr.experiments.asl import run_asl
lazy from fastbdr.experiments.demo import run_demo
lazy from fastbdr.experiments.letters import run_letters
lazy from fastbdr.experiments.mnist import run_mnist
lazy from fastbdr.experiments.settings import Settings

_POLICIES = ("none", "classic", "periodic", "auto", "skip-learned")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv` (default: `sys.argv[1:]`). Invalid input exits with status 1."""
    options = _build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an unencodable class name is not fatal
    try:
        options.run(options)
    except (InputError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"fastbdr: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastbdr", description="Find mislabelled samples while a PyTorch model trains."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    data_directory = os.environ.get("FASTBDR_DATA") or None

    audit = commands.add_parser("audit", help="find wrong labels in a table or an image directory")
    _add_audit_options(audit)
    audit.set_defaults(run=_run_audit)

    apply = commands.add_parser("apply", help="write a copy of the data with the reviewed labels")
    _add_apply_options(apply)
    apply.set_defaults(run=_run_apply)

    demo = commands.add_parser("demo", help="find flipped labels in the packaged letter data")
    demo.add_argument("--epochs", type=_parse_count, default=40, help="default: %(default)s")
    demo.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    demo.set_defaults(run=_run_demo)

    mnist = commands.add_parser("mnist", help="Dong's study: a CNN, optimizers and trees")
    mnist.add_argument(
        "--data",
        type=_parse_path,
        default=data_directory,
        help="the directory that contains MNIST/raw (default: FASTBDR_DATA, else a download)",
    )
    policies = ["classic", "auto", "skip-learned"]
    _add_study_options(mnist, "mnist", policies, parts=["sgd", "optimizers", "trees"], seed_count=2)
    mnist.set_defaults(run=_run_mnist)

    letters = commands.add_parser("letters", help="Rakshit's first study, or a table of your own")
    letters.add_argument(
        "--data", type=_parse_path, help="a table file (default: Letter Recognition)"
    )
    _add_table_options(letters)
    _add_study_options(letters, "letters", ["periodic", "auto"], ["fixed", "halted"], seed_count=3)
    letters.set_defaults(run=_run_letters)

    asl = commands.add_parser("asl", help="Rakshit's second study, or images of your own")
    asl.add_argument(
        "--data",
        type=_parse_path,
        default=data_directory and _parse_path(data_directory) / "asl_alphabet",
        help="a directory with one subdirectory per class (default: FASTBDR_DATA/asl_alphabet)",
    )
    asl.add_argument(
        "--features",
        type=_parse_path,
        metavar="FILE",
        help="the feature cache (default: features.sqlite in --out)",
    )
    _add_study_options(asl, "asl", ["periodic", "auto"], parts=["adam", "sgd"], seed_count=2)
    asl.set_defaults(run=_run_asl)

    commands.add_parser(
        "info", help="show the build configuration and the active kernels"
    ).set_defaults(run=_print_info)
    return parser


def _add_audit_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "path",
        type=_parse_path,
        metavar="PATH",
        help="a CSV, TSV, Excel, Parquet or JSON Lines file, or a directory of images by class",
    )
    add(
        "--out",
        type=_parse_path,
        default="results/audit",
        metavar="DIRECTORY",
        help="the directory for issues.csv and report.html (default: %(default)s)",
    )
    add("--model", help="the text or image encoder: a Hugging Face name or a local directory")
    add("--device", default="cpu", help="the encoder's torch device (default: %(default)s)")
    add(
        "--noise-rate",
        type=_parse_fraction,
        metavar="FRACTION",
        help="the fraction of wrong labels (default: estimated)",
    )
    _add_table_options(parser)


def _add_apply_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=_parse_path, metavar="PATH", help="the audited table or image directory")
    add("review", type=_parse_path, metavar="REVIEW", help="issues.csv, with reviewed_label filled")
    add(
        "--out",
        type=_parse_path,
        required=True,
        metavar="FILE",
        help="the corrected table, or a CSV manifest of the images",
    )
    add(
        "--accept-suggestions",
        action="store_true",
        help="give flagged samples without a reviewed_label their suggested_label",
    )
    add("--label", metavar="COLUMN", help="the label column (default: that of the audit)")


def _add_table_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("table options").add_argument
    add(
        "--label",
        metavar="COLUMN",
        help="the label column, by name or by number from 1 (default: the column named label or "
        "target, else the only column of text categories)",
    )
    add(
        "--ignore",
        metavar="COLUMN",
        nargs="+",
        action="extend",
        default=[],
        help="columns to exclude",
    )
    add("--sheet", metavar="NAME", help="the sheet of a workbook (default: the largest)")
    add("--encoding", help="the text encoding, such as cp1252 (default: detected)")
    add("--delimiter", type=_parse_delimiter, help=r"one character, or \t (default: detected)")
    add("--quoting", choices=["none"], help="read quotes as ordinary characters")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',' (default: detected)")
    add("--date-order", choices=["day-first", "month-first"], help="for dates such as 01/02/2024")


def _add_study_options(
    parser: argparse.ArgumentParser,
    name: str,
    policies: list[str],
    parts: list[str],
    seed_count: int,
) -> None:
    add = parser.add_argument
    add(
        "--out",
        type=_parse_path,
        default=f"results/{name}",
        help="the output directory (default: %(default)s)",
    )
    add("--quick", action="store_true", help="a short run on less data, to check the setup")
    add(
        "--noise", type=_parse_fraction, default=0.0, help="the fraction of training labels to flip"
    )
    add("--epochs", type=_parse_count, help="the maximum per run (default: depends on the study)")
    add(
        "--seeds",
        type=_parse_count,
        help=f"the number of seeds (default: {seed_count}, or 1 with --quick)",
    )
    add("--seed", type=int, default=0, help="the first seed (default: %(default)s)")
    add("--device", default="cpu", help="the torch device, such as cuda (default: %(default)s)")
    add(
        "--policy",
        nargs="+",
        type=str.lower,
        choices=_POLICIES,
        default=policies,
        help=f"the policies to compare with plain training (default: {' '.join(policies)})",
    )
    add("--only", nargs="+", choices=parts, default=parts, help="the parts of the study to run")
    parser.set_defaults(default_seed_count=seed_count)


def _parse_path(text: str) -> Path:
    """Expand the tilde that a shell leaves in --out=~/x. Path.expanduser raises on ~draft.csv."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _parse_fraction(text: str) -> float:
    try:
        fraction = float(text)
    except ValueError:
        fraction = math.nan
    if not 0 <= fraction < 1:
        raise argparse.ArgumentTypeError(f"must be a fraction in [0, 1), got {text!r}")
    return fraction


def _parse_delimiter(text: str) -> str:
    delimiter = text.replace(r"\t", "\t")
    if len(delimiter) != 1:
        raise argparse.ArgumentTypeError(f"must be one character, got {text!r}")
    return delimiter


def _check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(
            f"--device must be an available torch device, such as cpu, got {device} ({cause})"
        ) from error


def _make_settings(options: argparse.Namespace) -> Settings:
    _check_device(options.device)
    seed_count = options.seeds or (1 if options.quick else options.default_seed_count)
    return Settings(
        data_path=options.data,
        output_directory=options.out,
        seeds=[(options.seed + i) % 2**32 for i in range(seed_count)],
        policies=options.policy,
        parts=list(dict.fromkeys(options.only)),
        epoch_count=options.epochs,
        noise_rate=options.noise,
        device=options.device,
        quick=options.quick,
    )


def _make_read_options(options: argparse.Namespace) -> ReadOptions:
    return ReadOptions(
        **{field.name: getattr(options, field.name) for field in fields(ReadOptions)}
    )


def _run_audit(options: argparse.Namespace) -> None:
    command = require("fastbdr.audit.audit_command", "audit")
    _check_device(options.device)
    audit_options = command.AuditOptions(
        output_directory=options.out,
        read_options=_make_read_options(options),
        ignore=options.ignore,
        model_name=options.model,
        device=options.device,
        noise_rate=options.noise_rate,
    )
    command.run_audit(options.path, audit_options)


def _run_apply(options: argparse.Namespace) -> None:
    require("fastbdr.audit.apply_command", "audit").run_apply(
        options.path,
        options.review,
        options.out,
        label=options.label,
        accept_suggestions=options.accept_suggestions,
    )


def _run_demo(options: argparse.Namespace) -> None:
    run_demo(options.epochs, options.seed)


def _run_mnist(options: argparse.Namespace) -> None:
    run_mnist(_make_settings(options))


def _run_letters(options: argparse.Namespace) -> None:
    run_letters(_make_settings(options), _make_read_options(options), options.ignore)


def _run_asl(options: argparse.Namespace) -> None:
    run_asl(_make_settings(options), options.features)


def _print_info(options: argparse.Namespace) -> None:
    info = build_info()
    print(f"fastbdr {info['version']}, torch {torch.__version__}")
    print(f"vector instructions: {info['isa']} (available: {', '.join(info['available_isas'])})")
    print(f"threads: {info['threads']}")
    print(f"CUDA kernels: {', '.join(info['cuda_architectures'] or ['none built'])}")
    for device_index in range(torch.cuda.device_count()):
        reason = get_cuda_unavailable_reason(device_index)
        status = f"kernels not in use: {reason}" if reason else "kernels in use"
        print(f"cuda:{device_index}: {torch.cuda.get_device_name(device_index)}, {status}")
    if torch.cuda.device_count() == 0:
        print("GPUs: none")
