import os
import subprocess

import pytest

from processes import ROOT

BUILD = ROOT / os.environ.get("BUILD", "build")


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


@pytest.fixture(scope="session")
def make():
    return lambda *arguments: run("make", "--silent", *arguments, cwd=ROOT)


@pytest.fixture(scope="session")
def build(make):
    result = make("examples")
    assert result.returncode == 0, result.stdout + result.stderr
    return BUILD


@pytest.fixture(scope="session")
def vit(build):
    return lambda *arguments: run(build / "examples/vit", *arguments)


@pytest.fixture(scope="session")
def vit_base(make):
    result = make("vit-files")
    assert result.returncode == 0, result.stderr
    return BUILD / "downloads/vit-base-patch16-224"
