"""Registers this directory as the package `_osorch_guest`, and as a program runs one module of it.

The interpreter need not have osorch installed.
"""

import os
import sys

package = sys.modules.setdefault("_osorch_guest", type(sys)("_osorch_guest"))
package.__path__ = [os.path.dirname(os.path.abspath(__file__))]

if __name__ == "__main__":
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        del sys.path[0]  # This directory's module names must not shadow the user's.
    __import__(f"{package.__name__}.{sys.argv[1]}", fromlist=["main"]).main(*sys.argv[2:])
