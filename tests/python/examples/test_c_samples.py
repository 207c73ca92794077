"""Each C sample in docs/c.md compiles, and prints what the page says."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/c.md").read_text()
SAMPLES = re.findall(r"```c\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL)


def test_every_sample_shows_its_output():
    assert len(SAMPLES) == PAGE.count("```c\n") > 0


@pytest.mark.parametrize(("source", "output"), SAMPLES, ids=range(len(SAMPLES)))
def test_sample(build, tmp_path, source, output):
    program = tmp_path / "sample"
    command = ["cc", "-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", "-xc", "-"]
    command += [f"-L{build}", f"-Wl,-rpath,{build}", "-lhalftile", "-o", program]
    subprocess.run(command, input=source, text=True, check=True)
    assert subprocess.check_output([program], text=True) == output
