"""Converts a request's resources to the ones that workers declare with `--resources`."""

from collections.abc import Collection, Mapping

from osorch.contracts.execution import Resources

type Amounts = Mapping[str, float]


def convert_resources(requested: Resources, workers: Collection[Amounts]) -> Amounts:
    """Dask's resource names are arbitrary, so use the workers' spelling where they have one."""
    spellings = {name.upper().removesuffix("S"): name for worker in workers for name in worker}
    # One CPU is the worker thread that every child occupies.
    cpus = requested.cpus if requested.cpus != 1 else None
    amounts = {"CPU": cpus, "MEMORY": requested.memory, "GPU": requested.gpus}
    return {spellings.get(name, name): int(amount) for name, amount in amounts.items() if amount}


def describe_shortfall(amounts: Amounts, workers: Collection[Amounts]) -> str | None:
    """Return why none of `workers` could provide `amounts` even when idle, or None if one could."""
    if any(all(worker.get(name, 0) >= amounts[name] for name in amounts) for worker in workers):
        return None
    if not workers:
        return "The Dask scheduler has no workers."
    maxima = {name: max(worker.get(name, 0) for worker in workers) for name in amounts}
    requested = _format_amounts(amounts)
    return (
        f"No Dask worker offers {requested}; the maximum declared is {_format_amounts(maxima)}. "
        f'Request less, or start a worker with --resources "{requested}".'
    )


def _format_amounts(amounts: Amounts) -> str:
    return " ".join(f"{name}={amount:.0f}" for name, amount in amounts.items())
