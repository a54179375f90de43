import sys

from ampflash.cli import main

sys.exit(main())
