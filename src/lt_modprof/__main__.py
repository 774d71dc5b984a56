import sys

from lt_modprof.cli import main

sys.exit(main())
