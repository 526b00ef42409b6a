"""Copy this folder, and add to the job's YAML: `custom_register_path: from_yaml/register.py`"""

from pathlib import Path

from paddle_qb.callbacks import install_from_yaml

install_from_yaml(Path(__file__).with_name("paddle_qb.yaml"))
