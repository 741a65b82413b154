import pytest

from tests.host.mcp.clients import Coordinator


@pytest.fixture
def coordinator(shared_project):
    client = Coordinator(shared_project)
    yield client
    client.user.stop_child([client.id])
    client.user.call("remove_run", root_id=client.id)
