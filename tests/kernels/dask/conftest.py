import pytest

from tests.backends.scripted import ScriptedModel, build_backend_settings
from tests.kernels.dask.clusters import DaskCluster, create_tls_keys
from tests.projects import Project


@pytest.fixture(scope="module")
def model():
    with ScriptedModel() as scripted:
        yield scripted


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """A directory that children can read, as they can /etc, where sites keep their Dask keys."""
    return tmp_path_factory.mktemp("libraries")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, libraries):
    """Two workers behind TLS, with three threads between them."""
    with DaskCluster(tmp_path_factory.mktemp("cluster"), create_tls_keys(libraries)) as cluster:
        cluster.add_workers("plain", threads=2)
        cluster.add_workers("large", threads=1, resources="MEMORY=1e12 CPU=64 GPU=1")
        yield cluster


@pytest.fixture(scope="module")
def project_on_cluster(tmp_path_factory, cluster, model):
    """A project whose host may run one child of its own, and uses the cluster."""
    agents, variables = build_backend_settings("model", model)
    with Project(tmp_path_factory.mktemp("served")) as project:
        project.configure(dask_scheduler=cluster.address, max_running=1, agents=agents)
        project.variables |= variables | cluster.variables
        yield project


@pytest.fixture
def session(project_on_cluster, libraries, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries), prepend=":")
    monkeypatch.chdir(project_on_cluster.path)
    with project_on_cluster.connect() as session:
        yield session
