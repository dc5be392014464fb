"""`make gpu-check`: builds, tests, sanitizes and times the CUDA kernels, offline."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

BUILD = Path("build/gpu").resolve()
REPORT = Path(os.environ.get("GPU_REPORT", "results/gpu-check.json"))

CMAKE = ["cmake", "-S.", f"-B{BUILD}", "-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-DFASTBDR_CUDA=ON"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "cuda"]
SANITIZE = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name", "kns=fastbdr"]
KERNEL_CASES = [
    "tests/ops",
    "-k",
    "multithreaded or matches_analyze or sample_table and not opcheck",
]
# These need nothing but torch, pytest and hypothesis.
GPU_TESTS = [
    "tests/ops",
    *(f"tests/training/test_{name}.py" for name in ("checkpoint", "losses", "position_losses")),
]
# conftest loads the module that was built here.
MEASURE = "import conftest, benchmarks.gpu.latency as latency; latency.main()"

# Each stage's command, environment and timeout in seconds. The total is under ten minutes.
STAGES = {
    "configure": ([*CMAKE, f"-DPython_EXECUTABLE={sys.executable}"], {"CUDAARCHS": "native"}, 30),
    "build": (["cmake", "--build", BUILD], {}, 110),
    "tests": ([*PYTEST, *GPU_TESTS], {}, 140),
    # Without torch's cache each tensor is an allocation of its own, whose bounds memcheck knows.
    "memcheck": (
        [*SANITIZE, "--tool=memcheck", *PYTEST, *KERNEL_CASES],
        {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        90,
    ),
    "racecheck": ([*SANITIZE, "--tool=racecheck", *PYTEST, *KERNEL_CASES], {}, 110),
    "benchmark": ([sys.executable, "-c", MEASURE], {}, 110),
}


def run_stage(command, environment, timeout):
    for module in BUILD.glob("_native*.so"):
        environment = environment | {"FASTBDR_TEST_MODULE": str(module)}
    started = time.monotonic()
    done = subprocess.run(
        ["timeout", "--signal=KILL", str(timeout), *command],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    return {
        "passed": done.returncode == 0,
        "seconds": round(time.monotonic() - started),
        "stdout": done.stdout[-6000:],
        "stderr": done.stderr[-2000:],
    }


def main():
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU, and torch sees none")
    report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "stages": {}}
    REPORT.parent.mkdir(parents=True, exist_ok=True)
    for name, stage in STAGES.items():
        result = report["stages"][name] = run_stage(*stage)
        print(
            f"{name}: {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s",
            flush=True,
        )
        if not result["passed"]:
            print(result["stdout"], result["stderr"], sep="\n")
        elif name == "benchmark":
            print(result["stdout"])
        REPORT.write_text(json.dumps(report, indent=2))
        if not result["passed"] and name in ("configure", "build"):
            break
    print(f"Written to {REPORT}")
    sys.exit(not all(result["passed"] for result in report["stages"].values()))


if __name__ == "__main__":
    main()
