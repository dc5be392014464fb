"""A study's command-line options, and the training methods that it compares."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastbdr.policies import Auto, Classic, Periodic, Policy
from fastbdr.training import BDR


@dataclass(frozen=True)
class Method:
    """A training method: one column of a study's tables."""

    name: str
    policy: Policy | None
    skip_learned: bool = False

    def make_bdr(self, sample_count: int, seed: int) -> BDR | None:
        """Return a new `BDR`, or None for plain training."""
        if self.policy is None:
            return None
        return BDR(sample_count, policy=self.policy, seed=seed, skip_learned=self.skip_learned)


PLAIN = Method("plain", None)
AUTO = Method("Auto", Auto())


@dataclass(frozen=True)
class Settings:
    """The options that all studies share."""

    data_path: Path | None
    output_directory: Path
    seeds: list[int]
    policies: list[str]
    parts: list[str]
    epoch_count: int | None  # None selects the study's default
    noise_rate: float
    device: str
    quick: bool

    def get_epoch_count(self, default: int, quick_default: int) -> int:
        """Return `--epochs` if given, else the default that `--quick` selects."""
        return self.epoch_count or (quick_default if self.quick else default)

    def get_methods(self, periodic_policies: Sequence[Periodic]) -> list[Method]:
        """Return plain training and the `--policy` methods; `periodic` is `periodic_policies`."""
        methods = {
            "classic": [Method("Classic", Classic())],
            "periodic": [Method(_format_periodic_name(p), p) for p in periodic_policies],
            "auto": [AUTO],
            "skip-learned": [Method("Auto, skip_learned", Auto(), skip_learned=True)],
        }
        return [PLAIN, *(m for name in methods if name in self.policies for m in methods[name])]


def _format_periodic_name(policy: Periodic) -> str:
    return f"{'adaptive, ' if policy.adaptive else ''}every {policy.every_epochs}"
