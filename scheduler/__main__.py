import sys

from scheduler.cli.app import main

sys.exit(main())
