import copy
import gc
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from cyclopts import App, ArgumentCollection
from hypothesis import HealthCheck, settings
from support import CommandResult, Deployment

from kitaru_jev.cli import main
from kitaru_jev.testing import StandIn, ThrowawayKitaru, returns_desk

pytest_plugins = ["result_builders"]
LOOPBACK_HOSTS = ["127.0.0.1", "::1"]

# Without cached bytecode, every subprocess of a test compiles the package and its dependencies again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Subprocesses find this environment's `kitaru-jev`, `kitaru` and `uv` even if it is not activated.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
STARTUP_DIRECTORY = str(Path(__file__).with_name("subprocess_startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP_DIRECTORY, os.environ.get("PYTHONPATH")]))
# A background pytest inherits an ignored SIGINT, and would pass it on to the subprocesses that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Hypothesis generates the same examples in every run, and does not fail on timing on a loaded machine.
settings.register_profile(
    "deterministic", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("deterministic")


def pytest_addoption(parser):
    parser.addoption("--live", action="store_true", help="also call the hosted jev API, with TYPESAFE_API_KEY")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Start more workers than there are CPUs, because server tests spend much of their time waiting."""
    return os.process_cpu_count() + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude imported modules and collected tests from garbage collection, which would scan them repeatedly."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # `-m` must see these markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "throwaway" in item.fixturenames:
            item.add_marker("server")
        if "chromium_path" in item.fixturenames:
            item.add_marker("browser")
        if item.get_closest_marker("server") or item.get_closest_marker("browser"):
            item.add_marker("slow")
        if not item.get_closest_marker("live"):
            item.add_marker(pytest.mark.allow_hosts(LOOPBACK_HOSTS))
        elif not config.getoption("--live"):
            item.add_marker(pytest.mark.skip(reason="pass --live to call the hosted jev API"))


def require_executable(*names):
    """Return the path of the first of `names` on PATH. If there is none, skip the test, or fail it when CI is set."""
    for name in names:
        if path := shutil.which(name):
            return path
    reason = f"{names[0]} is not on PATH; install it to run this test"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def chromium_path():
    return require_executable("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="session")
def jq_path():
    return require_executable("jq")


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path):
    """Isolate every test and its subprocesses from the user's API keys, server and proxy."""
    if request.node.get_closest_marker("live"):
        return
    for name in list(os.environ):
        if name.startswith(("KITARU_", "TYPESAFE_", "LANGSMITH_", "LANGCHAIN_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TYPESAFE_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("KITARU_CONFIG_DIR", str(tmp_path / "kitaru-config"))
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("COLUMNS", "1000")  # assertions on messages do not depend on line wrapping
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def jev(isolated, monkeypatch):
    with StandIn(returns_desk.answer_by_rules, key=f"stand-in-key-{os.urandom(4).hex()}") as stand_in:
        for name, value in stand_in.env.items():
            monkeypatch.setenv(name, value)
        yield stand_in


def copy_arguments(arguments):
    """Copy cyclopts's arguments, in which parsing stores tokens and values."""
    copies = {id(argument): copy.copy(argument) for argument in arguments}
    for argument in copies.values():
        argument.tokens = []
        argument.children = ArgumentCollection(copies[id(child)] for child in argument.children)
    return ArgumentCollection(copies.values())


@pytest.fixture(scope="session")
def cached_signatures():
    """Inspect each command's signature once. cyclopts does so in every call, which takes a third of a typical call."""
    assemble_arguments, arguments_by_command = App.assemble_argument_collection, {}

    def get_arguments(app, **options):
        if options or not getattr(app.default_command, "__module__", "").startswith("kitaru_jev."):
            return assemble_arguments(app, **options)
        if app.default_command not in arguments_by_command:
            arguments_by_command[app.default_command] = assemble_arguments(app)
        return copy_arguments(arguments_by_command[app.default_command])

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(App, "assemble_argument_collection", get_arguments)
        yield


@pytest.fixture
def cli(capsys, cached_signatures):
    def invoke_cli(*args):
        status = main([str(arg) for arg in args])
        return CommandResult(status, *capsys.readouterr())

    return invoke_cli


@pytest.fixture(scope="session")
def throwaway():
    with ThrowawayKitaru(TASK_HEARTBEAT_TIMEOUT_SECONDS=6, TASK_SWEEP_INTERVAL_SECONDS=1) as server:
        yield server


@pytest.fixture
def kitaru(throwaway, isolated, monkeypatch):
    for name, value in (throwaway.env | {"KITARU_WORKER_HEARTBEAT_INTERVAL": "0.5"}).items():
        monkeypatch.setenv(name, value)
    with Deployment(throwaway) as deployment:
        yield deployment
