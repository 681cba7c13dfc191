import sys

from devabs.cli import main

if __name__ == "__main__":
    sys.exit(main())
