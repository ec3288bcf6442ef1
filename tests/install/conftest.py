"""The sdist and the wheel under test: those in the folder $DIST, or else fresh ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def dist(pytestconfig, tmp_path_factory):
    if "DIST" in os.environ:
        return Path(os.environ["DIST"]).resolve()
    folder = tmp_path_factory.mktemp("dist")
    # This makes the wheel from the sdist, as a user's pip would.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder]
    subprocess.check_call([*build, pytestconfig.rootpath], cwd=folder)
    return folder


@pytest.fixture(scope="session")
def sdist(dist):
    (path,) = dist.glob("*.tar.gz")
    return path


@pytest.fixture(scope="session")
def wheel(dist):
    (path,) = dist.glob("*.whl")
    return path
