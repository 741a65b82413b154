"""`osorch rm` and `osorch gc` can be interrupted at any moment."""

import asyncio
import random
import threading
from contextlib import suppress
from pathlib import Path

import osorch
from osorch.contracts.operations.supervision import CollectGarbage
from osorch.store.artifacts import ArtifactMetadata
from tests.kernel_free import open_run, run_service

WRITE_FILES_CODE = """
import os
os.mkdir('d')
for n in range(20): open(f'{n}.txt', 'w').write(f'{word} {n}'); open(f'd/{n}', 'w').write(word)"""


def test_cancelled_gc_does_not_delete_an_object_that_is_stored_meanwhile(tmp_path):
    async def store_during_gc():
        async with run_service(tmp_path) as service:
            caller = await open_run(service)
            has_started, may_continue, has_ended = (threading.Event() for _ in range(3))
            remove_unreferenced = service.store.objects.remove_unreferenced

            def remove_after_signal(*arguments):
                has_started.set()
                may_continue.wait()
                try:
                    return remove_unreferenced(*arguments)
                finally:
                    has_ended.set()

            service.store.objects.remove_unreferenced = remove_after_signal
            gc_task = asyncio.create_task(
                service.maintenance.collect_garbage(caller, CollectGarbage())
            )
            await asyncio.to_thread(has_started.wait)
            gc_task.cancel()  # A client that disconnects has this effect.
            root, metadata = service.tree.get_caller_session(caller), ArtifactMetadata("a", "added")
            store_task = asyncio.create_task(service.artifacts.store_bytes(root, metadata, b"new"))
            await asyncio.wait([store_task], timeout=0.3)
            may_continue.set()
            await asyncio.to_thread(has_ended.wait)
            return await store_task

    assert Path(asyncio.run(store_during_gc()).path).read_bytes() == b"new"


def test_host_kill_during_rm_or_gc_leaves_each_run_intact_or_removed(project):
    def create_run(word):
        session = project.connect()
        request = {
            "code": WRITE_FILES_CODE,
            "parameters": {"word": word},
            "outputs": ["*.txt", "d"],
        }
        return session, session.delegate(request)

    def is_intact(result, word):
        texts = [result.artifacts[f"{index}.txt"].load() for index in range(20)]
        member_texts = [path.read_text() for path in result.artifacts["d"].load().iterdir()]
        return (texts, member_texts) == ([f"{word} {index}" for index in range(20)], [word] * 20)

    (retained_run, result), generator = create_run("retained"), random.Random(8)
    for iteration in range(2):
        removed_run, removed_result = create_run(f"removed {iteration}")
        kill_timer = threading.Timer(
            generator.uniform(0, 0.01 * 3**iteration), project.find_host().kill
        )
        kill_timer.start()
        with suppress(osorch.HostUnavailable):
            retained_run.call("remove_run", root_id=removed_run.id)
            retained_run.call("gc")
        kill_timer.join()
        with suppress(osorch.NotFound):
            assert is_intact(removed_run.collect(removed_result), f"removed {iteration}")
            retained_run.call("remove_run", root_id=removed_run.id)
    retained_run.call("gc")

    assert is_intact(result, "retained")
    assert (
        len([*project.path.glob(".osorch/objects/*/*"), *project.path.glob(".osorch/staging/*")])
        == 22
    )


def test_mutually_dependent_runs_are_removed_only_together(shared_project):
    first, second = shared_project.connect(), shared_project.connect()
    for producer, consumer in ((first, second), (second, first)):
        consumer.delegate({"code": "x", "artifact_ids": [producer.add([1], name="x").id]})

    alone = shared_project.run_cli("rm", first.id)
    together = shared_project.run_cli("rm", first.id, second.id)

    assert alone.returncode == 2 and second.id in alone.stderr
    assert "Deleted 4 sessions" in together.stdout
