"""`ThrowawayKitaru` works without an activated environment, and cleans up after a failed start."""

import shutil
import sysconfig

import pytest

from kitaru_jev.testing import ThrowawayKitaru


@pytest.mark.parametrize("executable", ["kitaru", "uv"])
def test_subprocesses_find_executables_that_are_not_on_path(throwaway, monkeypatch, tmp_path, executable):
    monkeypatch.setenv("PATH", str(tmp_path))
    path = shutil.which(executable, path=throwaway.environment()["PATH"])
    assert path == f"{sysconfig.get_path('scripts')}/{executable}"


@pytest.mark.server
def test_failed_start_reports_the_log_and_removes_the_directory():
    kitaru = ThrowawayKitaru(TASK_SWEEP_INTERVAL_SECONDS="invalid")
    with pytest.raises(RuntimeError, match="TASK_SWEEP_INTERVAL_SECONDS"), kitaru:
        pass
    assert not kitaru.directory.exists()
