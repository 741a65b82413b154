import asyncio

import pytest

from osorch.store.project import Store


@pytest.fixture
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def open_store(runner, tmp_path):
    """Return a function that closes the open store, if any, and opens the one in `tmp_path`."""
    stores = []

    async def create_store():
        (tmp_path / ".osorch").mkdir(exist_ok=True)
        return Store(tmp_path)

    def reopen_store():
        if stores:
            stores.pop().database.close()
        stores.append(runner.run(create_store()))
        return stores[0]

    yield reopen_store
    for store in stores:
        store.database.close()


@pytest.fixture
def store(open_store):
    return open_store()
