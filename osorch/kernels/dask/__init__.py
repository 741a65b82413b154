"""Kernels on `dask.distributed` workers.

The host submits a task that only holds a `reservation`, so Dask decides where and when. The host
then controls a `LocalPlacement` on that worker (`worker_side`) over its own connection (`rpc`).
A child's code is never part of a task, so Dask's retries cannot run it twice.
"""
