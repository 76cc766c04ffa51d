"""`python -m launch_server`: one Baton worker."""

import sys

from baton.launch_server import main

if __name__ == "__main__":
    sys.exit(main())
