"""`python -m jaxlsq` is the `jaxlsq` command."""

import sys

from jaxlsq.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
