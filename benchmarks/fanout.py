"""Children beside stock jupyter_client kernels: time at equal concurrency, and memory."""

import asyncio
import secrets

import psutil
from jupyter_client.manager import AsyncKernelManager

from benchmarks.common import CONCURRENCY, build_row, compare_timings, open_scratch_project
from tests.projects import wait_until

PEER = "stock jupyter_client kernels"
SCIENTIFIC = (
    "import numpy as np, pandas as pd, matplotlib.pyplot as plt\n"
    "print(pd.DataFrame({{'x': np.arange({n})}}).x.sum())"
)
TRIVIAL = "print({n} * {n})"
LIVE_KERNEL_COUNT = 32


async def run_in_stock_kernel(code, semaphore, before_shutdown=None):
    """Return the printed text. The kernel is killed like a child, which is its fastest shutdown."""
    chunks = []
    async with semaphore:
        # Unix sockets, since kernels that start together can collide on ports.
        manager = AsyncKernelManager(transport="ipc", ip=f"kernel-{secrets.token_hex(4)}")
        await manager.start_kernel()
        client = manager.client()
        client.start_channels()
        await client.wait_for_ready()
        await client.execute_interactive(
            code, output_hook=lambda message: chunks.append(message["content"].get("text", ""))
        )
        if not before_shutdown:
            client.stop_channels()
            await manager.shutdown_kernel(now=True)
            return "".join(chunks)
    await before_shutdown()
    client.stop_channels()
    await manager.shutdown_kernel(now=True)
    return "".join(chunks)


async def run_stock_kernels(sources, before_shutdown=None):
    semaphore = asyncio.Semaphore(CONCURRENCY)
    return await asyncio.gather(
        *(run_in_stock_kernel(code, semaphore, before_shutdown) for code in sources)
    )


def get_pss_mebibytes(processes):
    return sum(process.memory_full_info().pss for process in processes) / 2**20


def measure_memory():
    code = SCIENTIFIC.format(n=1000)
    with open_scratch_project(max_running=LIVE_KERNEL_COUNT) as project:
        session = project.connect()
        children = session.delegate(
            [{"code": code + "\nimport time; time.sleep(600)"}] * LIVE_KERNEL_COUNT, wait=False
        )
        for child in children:
            wait_until(
                lambda child=child: (
                    session.call("transcript", session=child)["running_cell"] or {}
                ).get("outputs")
            )
        osorch_memory = get_pss_mebibytes(
            [project.find_host(), *project.find_host().children(recursive=True)]
        )
        session.stop_child(children)
    with open_scratch_project():
        barrier, readings = asyncio.Barrier(LIVE_KERNEL_COUNT), []

        async def read_memory_at_barrier():
            if await barrier.wait() == 0:
                kernels = [
                    p for p in psutil.Process().children() if "ipykernel_launcher" in p.cmdline()
                ]
                assert len(kernels) == LIVE_KERNEL_COUNT
                readings.append(get_pss_mebibytes(kernels))
            await barrier.wait()

        asyncio.run(run_stock_kernels([code] * LIVE_KERNEL_COUNT, read_memory_at_barrier))
    work = (
        f"memory (PSS) of {LIVE_KERNEL_COUNT} live scientific children, with the host and template"
    )
    return build_row(work, osorch_memory, PEER, readings[0], "MiB")


def run_benchmark():
    rows = []
    for label, template in (("scientific", SCIENTIFIC), ("trivial", TRIVIAL)):
        with open_scratch_project() as project:
            session = project.connect()
            session.delegate([{"code": template.format(n=1)}] * CONCURRENCY)
            for count in (1, 8, 32, 256):
                sources = [template.format(n=secrets.randbelow(10_000)) for _ in range(count)]
                osorch_seconds, peer_seconds = compare_timings(
                    lambda: [r.response for r in session.delegate([{"code": c} for c in sources])],  # noqa: B023
                    lambda: asyncio.run(run_stock_kernels(sources)),  # noqa: B023
                    repeats=5 if count == 1 else 3 if count == 8 else 1,
                )
                rows.append(
                    build_row(f"{count} {label} children, warm", osorch_seconds, PEER, peer_seconds)
                )
    return [*rows, measure_memory()]
