import sys

from specdial.cli import main

sys.exit(main())
