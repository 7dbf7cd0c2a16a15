"""`ray job submit --working-dir . -- python jobs/learn.py …` takes the arguments of `cfr learn`."""

import sys

from cfr_ray.cli.main import main

if __name__ == "__main__":
    main(["learn", *sys.argv[1:]])
