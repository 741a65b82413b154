"""`papermill --engine osorch`.

papermill imports this module while it is itself being imported, on every start. So the engine
derives from no class of papermill's, and its imports are lazy.
"""

from typing import Any

lazy from papermill.utils import nb_language

lazy from osorch.client.papermill.run import execute_notebook


class OsorchEngine:
    @staticmethod
    def nb_kernel_name(nb: Any, name: str | None = None) -> str:
        return name or nb.metadata.get("kernelspec", {}).get("name") or "python3"

    @staticmethod
    def nb_language(nb: Any, language: str | None = None) -> str:
        return str(nb_language(nb, language))

    @staticmethod
    def execute_notebook(nb: Any, kernel_name: str, **options: Any) -> Any:
        return execute_notebook(nb, kernel_name, **options)
