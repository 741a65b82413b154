"""The anywidget model. Its JavaScript is built from labextension/."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anywidget import AnyWidget, WidgetTrait
from traitlets import Dict, Unicode

_STATIC_DIRECTORY = Path(__file__).with_name("static")


class _CodeWidget(AnyWidget):
    """Sends the view's JavaScript to the page once, for all of a kernel's widgets."""

    _esm = "export default {}"
    source = Unicode().tag(sync=True)


@functools.cache
def _get_code_widget() -> _CodeWidget:
    return _CodeWidget(source=(_STATIC_DIRECTORY / "view.js").read_text("utf-8"))


class TreeWidget(AnyWidget):
    """A run's live tree. It fits into any ipywidgets layout."""

    _esm = (_STATIC_DIRECTORY / "loader.js").read_text("utf-8")
    code = WidgetTrait().tag(sync=True)
    reference: Any = Dict().tag(sync=True)
    snapshot: Any = Dict().tag(sync=True)

    def __init__(self, get_bundle: Callable[[], dict[str, Any]]) -> None:
        self._get_bundle = get_bundle
        if _get_code_widget().comm is None:  # As after `Widget.close_all()`.
            _get_code_widget.cache_clear()
        super().__init__(code=_get_code_widget())

    def build_view_bundle(self) -> dict[str, Any]:
        model = {"version_major": 2, "version_minor": 0, "model_id": self._model_id}
        return {"application/vnd.jupyter.widget-view+json": model}

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self._get_bundle()
