import sys

from lightning_hogwild.compare.command import main

if __name__ == "__main__":
    sys.exit(main())
