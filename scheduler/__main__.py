import sys

from scheduler._cli.app import main

sys.exit(main())
