"""Functions to give to `evict`: two hooks, and a Trainer's checkpoint."""

import subprocess
from pathlib import Path


def run(*command):
    """No shell, so a host's name stays one argument, whatever is in it."""
    return subprocess.run(command, check=True, timeout=30, stdout=subprocess.PIPE, text=True).stdout


def cordon_kubernetes_nodes(verdict):
    for pod in verdict["exclude_hosts"]:  # A pod's host name is the pod's name, not its node's.
        node = run("kubectl", "get", "pod", "--output=jsonpath={.spec.nodeName}", "--", pod)
        run("kubectl", "cordon", "--", node)


def drain_slurm_nodes(verdict):
    reason = f"paddle_qb: {verdict['reason']} at step {verdict['step']}"
    for host in verdict["exclude_hosts"]:
        node = host.partition(".")[0]
        run("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")


def save_trainer(trainer, step):
    """What the Trainer does at each `save_steps`. Callbacks add their state in `on_save`."""
    trainer._save_checkpoint(trainer.model_wrapped)
    trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
    return Path(trainer.args.output_dir, f"checkpoint-{step}")
