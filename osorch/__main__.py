"""`python -m osorch` is the `osorch` command."""

import sys

from osorch.client.cli import main

sys.exit(main())
