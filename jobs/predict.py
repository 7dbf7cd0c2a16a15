"""`ray job submit --working-dir . -- python jobs/predict.py …` takes the arguments of `cfr predict`."""

import sys

from cfr_ray.cli.main import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
