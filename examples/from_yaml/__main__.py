"""python -m examples.from_yaml [SETTING=VALUE ...]

Runs job.yaml in this process, as `paddleformers-cli train job.yaml` does on each GPU.
"""

import sys
from pathlib import Path

from examples.tiny_paddleformers import stand_in_for_gpu_packages


def main():
    stand_in_for_gpu_packages()
    from paddleformers.cli.launcher import launch

    sys.argv[1:1] = ["train", str(Path(__file__).with_name("job.yaml"))]
    launch()


if __name__ == "__main__":
    main()
