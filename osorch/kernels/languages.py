"""Generates the source code that differs between kernel languages.

The source runs in stock Jupyter, and contains values only as escaped literals.
"""

import keyword
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

lazy from papermill.exceptions import PapermillException
lazy from papermill.translators import papermill_translators

from osorch.contracts.errors import KernelError
from osorch.kernels.inspection import build_guest_call
from osorch.kernels.port import KernelInput

_R_READ_FRAME = """\
.read_frame <- function(path) {
  if (requireNamespace("arrow", quietly = TRUE)) return(as.data.frame(arrow::read_parquet(path)))
  if (!requireNamespace("nanoparquet", quietly = TRUE))
    stop("R needs the package nanoparquet or arrow to receive a frame. Install one.")
  frame <- as.data.frame(nanoparquet::read_parquet(path))
  # nanoparquet does not notice that a factor is ordered; pandas's description of the file says.
  notes <- nanoparquet::read_parquet_metadata(path)$file_meta_data$key_value_metadata[[1]]
  for (note in notes$value[notes$key == "pandas"])
    for (column in jsonlite::parse_json(note)$columns)
      if (isTRUE(column$metadata$ordered) && is.factor(frame[[column$field_name]]))
        class(frame[[column$field_name]]) <- c("ordered", "factor")
  frame
}"""
_R_LOADERS = {
    "frame": ".read_frame({})",
    "series": ".read_frame({})[[1]]",
    "json": "jsonlite::read_json({}, simplifyVector = TRUE, simplifyDataFrame = FALSE)",
}


class BoundValue(NamedTuple):
    variable: str
    filename: str
    format: str


def list_bound_values(inputs: Sequence[KernelInput]) -> list[BoundValue]:
    return [
        BoundValue(item.variable, item.filename, item.format)
        for item in inputs
        if item.variable and item.format
    ]


class Language:
    """The default for languages that are supported only through papermill's translators."""

    startup_source = ""
    """Prepares a kernel that a kernelspec's command has started."""
    closing_source = ""
    """Flushes open files. If it is empty, the kernel receives a shutdown request instead."""

    def __init__(self, name: str) -> None:
        self.name = name

    def build_setup_source(
        self, seed: int | None, parameters: Mapping[str, Any], inputs: Sequence[KernelInput] = ()
    ) -> str:
        """Return a cell that loads the values of `inputs`, sets `parameters` and sets `seed`."""
        parts = [
            self._build_values_source(list_bound_values(inputs)),
            self.build_parameters_source(parameters) if parameters else "",
            "" if seed is None else self._build_seed_source(seed),
        ]
        return "\n\n".join(part.strip() for part in parts if part)

    def build_parameters_source(self, parameters: Mapping[str, Any]) -> str:
        """Return the cell that papermill tags `injected-parameters`."""
        try:
            translator = papermill_translators.find_translator(self.name, self.name)
        except PapermillException:
            raise KernelError(
                f"Parameters cannot be passed to a {self.name} kernel. Pass them in a file."
            ) from None
        self._check_names(parameters)
        # These languages expand such characters inside the strings that papermill writes.
        if self.name in ("julia", "powershell") and "$" in repr(parameters):
            raise KernelError(f"A {self.name} parameter cannot contain '$'. Pass it in a file.")
        return str(translator.codify(dict(parameters)))

    def build_capture_source(self, source: str, stem: Path) -> str:
        """Return code that writes the value of the cell `source` for `kernels.capture`."""
        return ""

    def _check_names(self, names: Iterable[str]) -> None:
        for name in names:
            if not self._is_variable_name(name):
                raise KernelError(f"{name!r} is not a {self.name} variable's name. Rename it.")

    def _is_variable_name(self, name: str) -> bool:
        return name.isidentifier()

    def _build_seed_source(self, seed: int) -> str:
        return ""

    def _build_values_source(self, values: list[BoundValue]) -> str:
        """In other languages a value is only a file in the working directory."""
        return ""


def _format_python(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, Mapping):
        items = (f"{key!r}: {_format_python(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_format_python, value)) + "]"
    return repr(value)


class PythonLanguage(Language):
    """Its source runs in exported notebooks and in unforked kernels, which bind `_osorch`."""

    startup_source = build_guest_call("cells", "monitor_running_kernel()")

    def build_parameters_source(self, parameters: Mapping[str, Any]) -> str:
        self._check_names(parameters)
        lines = [f"{name} = {_format_python(value)}\n" for name, value in parameters.items()]
        return "# Parameters\n" + "".join(lines)

    def build_capture_source(self, source: str, stem: Path) -> str:
        return f"_osorch.write_previous_value({str(stem)!r})"

    def _is_variable_name(self, name: str) -> bool:
        return name.isidentifier() and not keyword.iskeyword(name)

    def _build_seed_source(self, seed: int) -> str:
        return f"_osorch.seed_generators({int(seed)})"

    def _build_values_source(self, values: list[BoundValue]) -> str:
        self._check_names(value.variable for value in values)
        return "\n".join(
            f"{value.variable} = _osorch.load_value({value.filename!r}, {value.format!r})"
            for value in values
        )


def _quote_r(text: str, quote: str = '"') -> str:
    if "\0" in text:
        raise KernelError("R's strings cannot hold a NUL character. Remove it.")

    def escape_character(character: str) -> str:
        if character in (quote, "\\"):
            return "\\" + character
        is_literal = " " <= character <= "~" or (quote == "`" and character.isprintable())
        return character if is_literal else f"\\U{{{ord(character):x}}}"

    return quote + "".join(map(escape_character, text)) + quote


def _format_r(value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int):
        return f"{value}L" if abs(value) < 2**31 else str(value)
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else str(value).title().replace("Nan", "NaN")
    if isinstance(value, str):
        return _quote_r(value)
    if isinstance(value, Mapping):
        items, names = (", ".join(map(_format_r, part)) for part in (value.values(), value))
        return f"setNames(list({items}), as.character(c({names})))"
    item_types = {float if type(item) is int else type(item) for item in value}
    is_vector = len(item_types) == 1 and item_types <= {bool, float, str}
    return f"{'c' if is_vector else 'list'}({', '.join(map(_format_r, value))})"


class RLanguage(Language):
    closing_source = (
        "invisible(lapply(getAllConnections(), function(n) if (n > 2) try(silent = TRUE, {"
        ' it <- getConnection(n); if (grepl("file$", class(it)[1]) &&'
        " nzchar(summary(it)$description)) close(it) }))); invisible(grDevices::graphics.off())"
    )

    def build_parameters_source(self, parameters: Mapping[str, Any]) -> str:
        return "# Parameters\n" + "".join(
            f"{_quote_r(name, '`')} <- {_format_r(value)}\n" for name, value in parameters.items()
        )

    def build_capture_source(self, source: str, stem: Path) -> str:
        function = Path(__file__).with_name("capture.R").read_text()
        call = f"(.Last.value, {_quote_r(source)}, {_quote_r(str(stem))})"
        return f"invisible(eval(quote({function}), baseenv()){call})"

    def _build_seed_source(self, seed: int) -> str:
        return f"set.seed({int(seed)})"

    def _build_values_source(self, values: list[BoundValue]) -> str:
        has_frames = any(value.format in ("frame", "series") for value in values)
        lines = [_R_READ_FRAME] if has_frames else []
        for variable, filename, value_format in values:
            if not (loader := _R_LOADERS.get(value_format)):
                raise KernelError(f"R cannot load the {value_format} {variable!r}. Pass a frame.")
            lines.append(f"{_quote_r(variable, '`')} <- {loader.format(_quote_r(filename))}")
        return "\n".join(lines)


def get_language(name: str) -> Language:
    """`name` comes from an `Environment` or from a notebook's metadata."""
    return {"python": PythonLanguage, "r": RLanguage}.get(name.lower(), Language)(name.lower())
