"""`cfr predict` as a job: `ray job submit --working-dir . -- python jobs/predict.py …`"""

import sys

from cfr_ray.cli.main import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
