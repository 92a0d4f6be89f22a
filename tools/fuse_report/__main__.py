"""`python -m opt_fuse.tools.fuse_report`."""

import sys

from opt_fuse.tools.fuse_report import main

if __name__ == "__main__":
    sys.exit(main())
