"""`cfr learn` as a job: `ray job submit --working-dir . -- python jobs/learn.py …`"""

import sys

from cfr_ray.cli.main import main

if __name__ == "__main__":
    main(["learn", *sys.argv[1:]])
