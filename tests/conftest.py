import pytest
from harness import Job
from namespaces import Network, why_unavailable


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.close()


@pytest.fixture
def _namespaces():
    if reason := why_unavailable():
        pytest.skip(reason)


@pytest.fixture
def network(tmp_path, _namespaces):
    with Network(tmp_path) as network:
        yield network
