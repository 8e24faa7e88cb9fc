import os
import runpy
import types
from pathlib import Path

import pytest
from hypothesis import settings

SHARED = Path(os.environ.get("DISTSEG_SHARED", Path(__file__).parents[2] / "shared"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# With NUMBA_ENABLE_CUDASIM=0, the tests of the CUDA backend run on a real GPU.
os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")

# No S3 client may look for real credentials.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """When DISTSEG_SHARED is set, skipping a test of the real rasters is a failure."""
    report = yield
    if report.skipped and "DISTSEG_SHARED" in os.environ and "data" in item.fixturenames:
        report.outcome = "failed"
        report.longrepr = f"{item.nodeid} was skipped although DISTSEG_SHARED is set: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def data():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the real rasters; DISTSEG_SHARED names their directory")
    return SHARED / "data"


@pytest.fixture(scope="session")
def reference(data):
    return types.SimpleNamespace(**runpy.run_path(SHARED / "reference.py"))


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def cluster():
    """Four single-threaded worker processes, which do not share the tests' working directory."""
    from helpers import start_local_cluster

    with start_local_cluster(4) as running:
        yield running
