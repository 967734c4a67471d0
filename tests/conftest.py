import os
import pkgutil

import pytest

from tests import support

os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = [module.name for module in pkgutil.iter_modules(support.__path__, "tests.support.")]
pytest.register_assert_rewrite(*pytest_plugins)  # They import each other before pytest loads them all.


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Isolates each test from the user's EDGEVOX_* variables and XDG directories."""
    home = tmp_path_factory.mktemp("home")
    for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(home / name.lower()))
    for name in [name for name in os.environ if name.startswith("EDGEVOX_")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT", raising=False)  # An in-process `edgevox-train --jobs` sets it.


def pytest_itemcollected(item):
    if "tiny_model" in item.fixturenames:
        item.add_marker("torch")


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips"):
        _file, _line, reason = report.longrepr
        report.outcome, report.longrepr = "failed", reason
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Applies --no-skips to modules that skip at import time."""
    return _fail_if_skipped((yield), collector.config)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
