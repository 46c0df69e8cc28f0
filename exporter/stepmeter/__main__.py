"""`python -m stepmeter`."""

import sys

from stepmeter.cli.main import main

sys.exit(main())
