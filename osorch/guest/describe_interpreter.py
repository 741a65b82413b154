"""Prints the locations of this interpreter and its packages, as JSON."""

import importlib.machinery
import json
import site
import sys


def main() -> None:
    sites = [*site.getsitepackages(), *filter(None, [site.ENABLE_USER_SITE and site.USER_SITE])]
    # setuptools' editable installs map names to directories in their own import hook.
    hooks = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
    description = {
        "version": ".".join(map(str, sys.version_info[:3])),
        "prefixes": [sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix],
        "path": sys.path,
        "sites": sites,
        "suffixes": importlib.machinery.EXTENSION_SUFFIXES,
        "mapped": dict(item for hook in hooks for item in getattr(hook, "MAPPING", {}).items()),
    }
    print("\n" + json.dumps(description))
