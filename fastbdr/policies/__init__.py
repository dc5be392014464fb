"""Policies, which map per-sample statistics to the samples to flag and to remove."""

from fastbdr.policies.auto import Auto
from fastbdr.policies.base import Assessment, Decision, NoiseEstimate, Policy, SampleStats, State
from fastbdr.policies.published import Classic, Periodic

__all__ = [
    "Assessment",
    "Auto",
    "Classic",
    "Decision",
    "NoiseEstimate",
    "Periodic",
    "Policy",
    "SampleStats",
    "State",
]
