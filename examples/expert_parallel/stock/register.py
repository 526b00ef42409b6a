"""The file that a job names in `custom_register_path`. Copy it, with paddle_qb.yaml."""

from pathlib import Path

from paddle_qb.callbacks import install_from_yaml

install_from_yaml(Path(__file__).with_name("paddle_qb.yaml"))
