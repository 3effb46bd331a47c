import sys

from elfprobe._cli.main import main

sys.exit(main())
