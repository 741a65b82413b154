"""Late events and storage errors in the service, on fake kernels."""

import asyncio
import errno

import pytest

from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.errors import Conflict
from osorch.contracts.execution import Cell
from osorch.contracts.manifest import SessionRecord
from osorch.contracts.operations.delegation import Delegate, Retry, SendMessage
from osorch.contracts.operations.table import Caller
from osorch.contracts.records import Assignment
from osorch.contracts.steps import CellStep
from osorch.service import extracted_inputs
from osorch.service.ports import Replay
from osorch.store.artifacts import ArtifactMetadata
from tests.kernel_free import open_run, run_service


async def start_child(service, user, **fields):
    batch = await service.spawner.spawn_batch(user, Delegate(requests=[{"code": "1"} | fields]))
    return service.tree.get_session(batch.children[0])


class BlockedCells(asyncio.Queue):
    """Each cell adds a future to this queue, and ends when that has a result."""

    async def __call__(self, session_id, source):
        self.put_nowait(future := asyncio.Future())
        await future


def test_late_worker_loss_does_not_abort_the_next_attempt(tmp_path):
    async def report_loss_twice():
        async with run_service(tmp_path, cells := BlockedCells()) as service:
            node = await start_child(service, await open_run(service))
            await cells.get()
            on_lost = service.attempts.current[node.id].kernel.launch.remote_options.on_lost
            on_lost()
            second_cell = await cells.get()

            on_lost()

            second_cell.set_result(None)
            await service.tree.wait_until_finished(node)
            return node.state, node.restarts

    assert asyncio.run(report_loss_twice()) == ("completed", 1)


def test_question_from_a_cancelled_child_opens_no_item(tmp_path):
    async def ask_while_closing():
        async with run_service(tmp_path, cells := BlockedCells()) as service:
            node = await start_child(service, await open_run(service))
            await cells.get()
            service.lifecycle.stop_session(node, "Stopped.")
            question = SendMessage(target="parent", message="Which unit?", kind="question")
            with pytest.raises(Conflict, match="has ended"):
                await service.messaging.send_message(Caller("kernel", node.id), question)
            return service.store.items.list_pending()

    assert asyncio.run(ask_while_closing()) == []


def test_failed_replay_cannot_be_retried_as_an_empty_program(tmp_path):
    async def fail_cell(session_id, source):
        return Cell(source=source, status="error")

    async def retry_replay():
        async with run_service(tmp_path, fail_cell) as service:
            root = service.tree.get_caller_session(user := await open_run(service))
            replay = Replay(SessionRecord(**vars(root), steps=[CellStep(source="1 / 0")]), None)
            node = await service.spawner.spawn_replay(root, DelegateRequest(), Assignment(), replay)
            await service.tree.wait_until_finished(node)
            await service.delegation.retry_children(user, Retry(children=[node.id]))

    with pytest.raises(Conflict, match="Start the rerun again"):
        asyncio.run(retry_replay())


def test_error_while_scanning_extracted_inputs_names_the_workspace(tmp_path, monkeypatch):
    def fail_scan(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    async def execute_child():
        async with run_service(tmp_path) as service:
            root = service.tree.get_caller_session(user := await open_run(service))
            metadata = ArtifactMetadata("a.zip", "added")
            archive = await service.artifacts.store_bytes(root, metadata, b"zip")
            fields = {"artifact_ids": [archive.id], "extracted_inputs": ["a.zip"]}
            node = await start_child(service, user, **fields)
            await service.tree.wait_until_finished(node)
            return service.store.sessions.get_outcome(node.id)

    monkeypatch.setattr(extracted_inputs, "find_directory_changes", fail_scan)

    outcome = asyncio.run(execute_child())

    assert outcome.kernel and "Its files are still in" in outcome.error
