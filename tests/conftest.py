import os

import pytest
import structlog
from hypothesis import settings

from tests.support.gateway import PER_IP_LIMITS, Gateway, PaperProcess
lazy from tests.support.postgres import Postgres, find_postgres_binaries

pytest.register_assert_rewrite("tests.support.harness")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI every dependency is installed, so a skip means that a check silently did not run."""
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True, scope="session")
def disable_logger_caching():
    """A logger that is cached during one test would escape `capture_logs` in later ones."""
    configure = structlog.configure

    def configure_uncached(**options):
        configure(**options | {"cache_logger_on_first_use": False})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(structlog, "configure", configure_uncached)
        yield


@pytest.fixture
def gateway(tmp_path):
    """The real gateway on a new paper home, with prices that stay put."""
    with Gateway(tmp_path / "home") as running:
        yield running


@pytest.fixture(scope="session")
def postgres():
    if find_postgres_binaries() is None:
        pytest.skip("PostgreSQL's initdb is not installed")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def paper_exchange(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper") / "exchange"
    with PaperProcess(directory, without=PER_IP_LIMITS) as running:
        yield running
