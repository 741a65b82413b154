"""Lists installed packages from their metadata on disk, without importing or running anything."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from osorch.contracts.execution import Package


def _list_names(directory: str | Path) -> list[str]:
    is_readable = os.path.isdir(directory) and os.access(directory, os.R_OK)
    return sorted(os.listdir(directory)) if is_readable else []


def _search_file(path: Path, pattern: str) -> str:
    """Return the first group of the first match, or "" if there is no such match or file."""
    match = path.is_file() and re.search(pattern, path.read_text(errors="replace"), re.MULTILINE)
    return match[1] if match else ""


def has_distributions(directory: str) -> bool:
    return any(name.endswith(".dist-info") for name in _list_names(directory))


def list_pip_packages(sites: Iterable[str]) -> Iterable[Package]:
    packages: dict[str, Package] = {}
    for path in (Path(site, name) for site in sites for name in _list_names(site)):
        if path.suffix in (".dist-info", ".egg-info"):
            name, version, *_ = [*path.stem.split("-"), ""]
            name = re.sub(r"[_.]+", "-", name).lower()
            version = version or _search_file(path / "PKG-INFO", r"^Version: *(\S+)")
            editable = bool(_search_file(path / "direct_url.json", r'"editable":\s*(true)'))
            package = Package(name=name, version=version, manager="pip", editable=editable)
            packages.setdefault(name, package)
    return packages.values()


def list_conda_packages(prefix: str) -> Iterator[Package]:
    for name in _list_names(Path(prefix, "conda-meta")):
        if match := re.fullmatch(r"(.+)-([^-]+)-([^-]+)\.json", name):
            yield Package(name=match[1], version=match[2], build=match[3], manager="conda")


def list_r_packages(libraries: Iterable[str]) -> Iterable[Package]:
    packages: dict[str, Package] = {}
    for path in (Path(library, name) for library in libraries for name in _list_names(library)):
        if version := _search_file(path / "DESCRIPTION", r"^Version: *(\S+)"):
            packages.setdefault(path.name, Package(name=path.name, version=version, manager="r"))
    return packages.values()
