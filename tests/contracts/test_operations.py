import subprocess
import sys

from osorch.contracts.operations import OPERATIONS, Trait, select_operations


def test_traits_are_readable_without_importing_pydantic():
    code = (
        "import sys; from osorch.contracts.operations import Trait, select_operations;"
        "assert select_operations(Trait.REPEATABLE); sys.exit('pydantic' in sys.modules)"
    )

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_request_model_is_documented_and_belongs_to_one_operation():
    request_models = {operation.request for operation in OPERATIONS.values()}

    assert len(request_models) == len(OPERATIONS)
    assert all(model.__doc__ for model in request_models)


def test_operations_that_start_work_are_not_repeatable_or_read_only():
    unsafe = {"delegate", "retry", "decide", "run_cell", "run_plan", "run_workers", "rerun"}

    assert select_operations(Trait.READ_ONLY) <= select_operations(Trait.REPEATABLE)
    assert unsafe.isdisjoint(select_operations(Trait.REPEATABLE))
