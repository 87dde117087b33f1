import sys

from racecheck.cli.main import main

sys.exit(main())
