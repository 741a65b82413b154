"""Background imports and tasks."""

import asyncio

from osorch.concurrency import BackgroundTasks, import_in_thread

SLOW_MODULE = """\
import time, {name}
time.sleep(0.05)
started = {name}.__dict__.setdefault("started", [])
started.append(__name__)
time.sleep(0.05)
ran_exclusively = started[-1] == __name__
"""


def test_libraries_are_imported_one_at_a_time(tmp_path, monkeypatch):
    names = ["slow_library_a", "slow_library_b"]
    (tmp_path / "import_log.py").touch()
    for name in names:
        (tmp_path / f"{name}.py").write_text(SLOW_MODULE.format(name="import_log"))
    monkeypatch.syspath_prepend(tmp_path)

    async def load_all():
        return await asyncio.gather(*map(import_in_thread, names))

    assert [module.ran_exclusively for module in asyncio.run(load_all())] == [True, True]


def test_background_tasks_drop_finished_tasks_and_cancel_the_rest():
    async def run_tasks():
        tasks = BackgroundTasks()
        finished, blocked = map(tasks.start_task, (asyncio.sleep(0), asyncio.Event().wait()))
        await finished
        assert tasks == {blocked}
        await tasks.cancel_tasks()
        assert blocked.cancelled() and not tasks

    asyncio.run(run_tasks())
