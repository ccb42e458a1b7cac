"""A run that starts while the folder is locked."""

import pytest

import endospore as es
from endospore.recovery.runtime import run_folder
from endospore.storage.location import LOCK_NAME


@pytest.mark.parametrize("holder", ["process 7 on a-dead-host", ""])
def test_a_job_waits_for_the_lock_of_another_host_to_lapse(tmp_path, monkeypatch, holder):
    with es.Checkpoints(tmp_path) as before:
        before.lock()
        (tmp_path / LOCK_NAME).write_text(holder)
        monkeypatch.setattr("endospore.recovery.job._LOCK_WAIT_S", 0)
        monkeypatch.setattr(run_folder._log, "warning", lambda *_: before.close())  # The lease runs out.
        with es.Job(tmp_path), pytest.raises(es.LockedError):
            es.Checkpoints(tmp_path).lock()


def test_a_holder_on_this_host_is_not_waited_for_and_a_living_one_elsewhere_not_for_ever(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("endospore.recovery.job._LOCK_WAIT_S", 0)
    monkeypatch.setattr(run_folder, "INHERITANCE_WAIT_S", 0.05)
    with es.Checkpoints(tmp_path) as other:
        other.lock()
        for waits in (False, True):
            with pytest.raises(es.LockedError):
                es.Job(tmp_path)
            assert ("another host holds" in caplog.text) == waits
            (tmp_path / LOCK_NAME).write_text("process 7 on another-host")
