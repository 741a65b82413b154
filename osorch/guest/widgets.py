"""Replaces the browser for ipywidgets: stores their state, and fills their `Output` areas."""

from __future__ import annotations

import base64
import io
import sys
from typing import Any

_MAX_TEXT_CHARACTERS = 512 << 10
_MAX_OUTPUTS = 1000


class _CapturingStream(io.TextIOBase):
    def __init__(self, widgets: WidgetStates, name: str, original: Any) -> None:
        self._widgets, self._name, self.original = widgets, name, original

    def write(self, text: str) -> int:
        if not self._widgets.consume_message("stream", {"name": self._name, "text": text}):
            self.original.write(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def fileno(self) -> int:
        return int(self.original.fileno())


class WidgetStates:
    def __init__(self) -> None:
        self._states: dict[str, dict[str, Any]] = {}
        self._buffers: dict[str, dict[tuple[Any, ...], Any]] = {}
        self._changed_ids: set[str] = set()
        self._capturing_ids: list[str] = []
        self._pending_clear_ids: set[str] = set()

    def consume_message(self, msg_type: str, content: dict[str, Any], buffers: Any = None) -> bool:
        """Apply a message that is addressed to a widget, and return whether it was."""
        if msg_type.startswith("comm_"):
            self._update_state(content["comm_id"], content.get("data"), buffers or ())
            return True
        if not self._capturing_ids or msg_type == "update_display_data":
            return False
        self._add_output(self._capturing_ids[-1], msg_type, content)
        return True

    def pop_changed_models(self) -> dict[str, Any]:
        """Return the models changed since the last call, in the format of notebook metadata."""
        changed_ids, self._changed_ids = sorted(self._changed_ids), set()
        return {model_id: self._serialize_model(model_id) for model_id in changed_ids}

    def _update_state(self, model_id: str, data: Any, buffers: Any) -> None:
        update = data.get("state") if isinstance(data, dict) else None
        if not (isinstance(update, dict) and (model_id in self._states or "_model_name" in update)):
            return
        state = self._states.setdefault(model_id, {})
        state.update(update)
        self._changed_ids.add(model_id)
        for index, path in enumerate(data.get("buffer_paths", ())):
            self._buffers.setdefault(model_id, {})[tuple(path)] = buffers[index]
        if state["_model_name"] == "OutputModel" and "msg_id" in update:
            self._capturing_ids = [other for other in self._capturing_ids if other != model_id]
            self._capturing_ids += [model_id] if update["msg_id"] else []
            self._redirect_streams()

    def _redirect_streams(self) -> None:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if self._capturing_ids and not isinstance(stream, _CapturingStream):
                setattr(sys, name, _CapturingStream(self, name, stream))
            elif isinstance(stream, _CapturingStream) and not self._capturing_ids:
                setattr(sys, name, stream.original)

    def _add_output(self, model_id: str, msg_type: str, content: dict[str, Any]) -> None:
        state = self._states[model_id]
        self._changed_ids.add(model_id)
        if msg_type == "clear_output" and content.get("wait"):
            self._pending_clear_ids.add(model_id)
            return
        outputs = [] if model_id in self._pending_clear_ids else list(state.get("outputs", ()))
        self._pending_clear_ids.discard(model_id)
        output = {"output_type": msg_type, **content}
        output.pop("transient", None)
        if msg_type == "stream" and outputs and outputs[-1].get("name") == output["name"]:
            output["text"] = (outputs.pop()["text"] + output["text"])[-_MAX_TEXT_CHARACTERS:]
        state["outputs"] = [] if msg_type == "clear_output" else [*outputs, output][-_MAX_OUTPUTS:]

    def _serialize_model(self, model_id: str) -> dict[str, Any]:
        state = self._states[model_id]
        names = ("model_name", "model_module", "model_module_version")
        model = {**{name: state.get(f"_{name}") for name in names}, "state": state}
        if model_id in self._buffers:
            model["buffers"] = [
                {"path": path, "encoding": "base64", "data": base64.b64encode(data).decode()}
                for path, data in self._buffers[model_id].items()
            ]
        return model
