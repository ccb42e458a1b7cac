import functools

import pytest

from tests.recovery.network import Network
from tests.recovery.runs import Run, endospore_run


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """The final state of each rank of `train.py` in a run with no faults."""

    @functools.cache
    def digests(workers, *arguments):
        found = Run(tmp_path_factory.mktemp("clean"), endospore_run(workers), *arguments).finish().digests()
        assert len(set(found.values())) == workers
        return found

    return digests


@pytest.fixture
def network():
    if not Network.is_possible():
        pytest.skip("needs `ip` and the right to make network namespaces")
    with Network() as made:
        yield made
