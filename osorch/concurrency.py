"""Background tasks and imports that do not block an event loop."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import ModuleType
from typing import Any

# Two threads that enter one package by different modules can deadlock, and leave it half imported.
_import_executor = ThreadPoolExecutor(1, "import")
_imported_modules: dict[str, ModuleType] = {}


async def import_in_thread(name: str) -> ModuleType:
    """Import the module `name` in a thread, so that the loop keeps serving requests."""
    if name not in _imported_modules:
        loop = asyncio.get_running_loop()
        _imported_modules[name] = await loop.run_in_executor(_import_executor, import_module, name)
    return _imported_modules[name]


class BackgroundTasks(set[asyncio.Task[Any]]):
    """The unfinished tasks of one owner. The event loop itself holds only weak references."""

    def start_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self.add(task)
        task.add_done_callback(self.discard)
        return task

    async def join_tasks(self) -> None:
        """Wait for the current tasks, and ignore their exceptions."""
        await asyncio.gather(*self, return_exceptions=True)

    async def cancel_tasks(self) -> None:
        for task in self:
            task.cancel()
        await self.join_tasks()
