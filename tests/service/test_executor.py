"""The executor's control flow, on fake kernels: a replay takes the same path as the first run."""

import asyncio
import json

import nbformat
import pytest

from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.execution import Cell
from osorch.contracts.manifest import SessionRecord
from osorch.contracts.operations.delegation import Delegate
from osorch.contracts.records import Assignment
from osorch.contracts.steps import CellStep, RestartStep
from osorch.formats import notebook_reader, programs
from osorch.service.ports import Replay
from tests.kernel_free import open_run, run_service

CELL_FIELDS = {"raise": {"status": "error"}, "die": {"status": "died"}, "exit": {"exited": True}}
PARAMETERS_SOURCE = "# Parameters\nalpha = 2\n"


class NoChildren:
    async def wait_for_children(self):
        pass


def execute_child(project, start_child):
    """Return the executed sources, the failure class and the count of kernels of one child."""
    sources = []

    async def execute_cell(session_id, source):
        sources.append(source)
        return Cell(source=source, **CELL_FIELDS.get(source, {}))

    async def run_child():
        async with run_service(project, execute_cell) as service:
            node = await start_child(service, await open_run(service))
            await service.tree.wait_until_finished(node)
            kernel_count = len(service.store.transcripts.list_entries(node.id, "kernel"))
            return sources, node.failure, kernel_count

    return asyncio.run(run_child())


def execute_request(project, request):
    async def start_child(service, user):
        batch = await service.spawner.spawn_batch(user, Delegate(requests=[request]))
        return service.tree.get_session(batch.children[0])

    return execute_child(project, start_child)


def execute_replay(project, steps, *, parameters=None, agent=False, differences=None):
    async def start_child(service, user):
        root = service.tree.get_session(user.session_id)
        record = SessionRecord(**vars(root) | {"agent": agent}, steps=steps)
        replay = Replay(record, NoChildren(), [] if differences is None else differences)
        request = DelegateRequest(parameters=parameters or {})
        return await service.spawner.spawn_replay(root, request, Assignment(), replay)

    return execute_child(project, start_child)


@pytest.mark.parametrize(
    ("cells", "expected_sources", "expected_failure"),
    [
        (["a", "alpha"], [PARAMETERS_SOURCE, "a", "alpha"], None),
        (["alpha = 1:parameters", "b"], ["alpha = 1", PARAMETERS_SOURCE, "b"], None),
        (["raise", "alpha"], [PARAMETERS_SOURCE, "raise"], "error"),
        (["raise:raises-exception", "alpha"], [PARAMETERS_SOURCE, "raise", "alpha"], None),
        (["die:raises-exception", "alpha"], [PARAMETERS_SOURCE, "die"], "kernel_died"),
        (["exit", "alpha"], [PARAMETERS_SOURCE, "exit"], None),
        (["a:skip-execution", "alpha"], [PARAMETERS_SOURCE, "alpha"], None),
    ],
)
def test_notebook_and_its_replay_execute_the_same_cells(
    tmp_path, cells, expected_sources, expected_failure
):
    notebook = nbformat.v4.new_notebook()
    for source, *tags in (cell.split(":") for cell in cells):
        notebook.cells.append(nbformat.v4.new_code_cell(source, metadata={"tags": tags}))
    (path := tmp_path / "study.ipynb").write_text(json.dumps(notebook))
    source = notebook_reader.read_notebook(path, path.name)
    steps = programs.build_notebook_program(source, has_parameters=True)

    first = execute_request(tmp_path, {"notebook": path.name, "parameters": {"alpha": 2}})
    replayed = execute_replay(tmp_path, steps, parameters={"alpha": 2})

    assert first == replayed == (expected_sources, expected_failure, 1)


def test_agent_replay_continues_after_an_exit_a_crash_and_a_restart(tmp_path):
    steps = [
        CellStep(source="exit"),
        CellStep(source="die", may_fail=True, status="died"),
        CellStep(source="a"),
        RestartStep(),
        CellStep(source="b"),
    ]

    assert execute_replay(tmp_path, steps, agent=True) == (["exit", "die", "a", "b"], None, 3)


def test_replay_reports_a_failed_cell_that_now_succeeds(tmp_path):
    steps, differences = [CellStep(number=4, source="a", may_fail=True, status="error")], []

    execute_replay(tmp_path, steps, agent=True, differences=differences)

    assert differences == ["Cell 4 now succeeds, unlike in the record."]
