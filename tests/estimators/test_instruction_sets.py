import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastbdr import build_info

INFO = build_info()


@pytest.mark.parametrize("isa", [isa for isa in INFO["available_isas"] if isa != INFO["isa"]])
def test_search_on_other_instruction_sets(isa):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_search.py")]
    environment = os.environ | {"FASTBDR_ISA": isa}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
