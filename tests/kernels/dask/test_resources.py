from osorch.contracts.execution import Resources
from osorch.kernels.dask.resources import convert_resources, describe_shortfall


def test_resources_use_the_workers_spelling():
    requested = Resources(cpus=2, gpus=1)

    assert convert_resources(requested, [{"cpus": 8}]) == {"cpus": 2, "GPU": 1}


def test_one_cpu_needs_no_declared_resource():
    assert convert_resources(Resources(cpus=1), []) == {}


def test_one_worker_must_provide_all_resources():
    amounts = {"CPU": 2, "GPU": 1}

    assert describe_shortfall(amounts, [{"CPU": 2}, {"CPU": 4, "GPU": 1}]) is None
    assert '--resources "CPU=2 GPU=1"' in describe_shortfall(amounts, [{"CPU": 2}, {"GPU": 1}])
