"""What `install` does to fine-tuning and to pretraining, in PaddleFormers' real Trainer.

    python tools/bench_install.py [--seeds N] [--steps N] [--only PART] [--release CHECKOUT]

Each seed pretrains a model on the Python reference, and fine-tunes it on one narrow module of the
standard library. With --release, pretraining also runs under that checkout's paddle_qb, and this
one resumes its checkpoint. Exits with 1 if the default harms fine-tuning or slows pretraining.
"""

import argparse
import contextlib
import importlib.util
import io
import logging
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from paddle.distributed import fleet

sys.path.append(str(Path(__file__).resolve().parents[1]))  # last, so that --release comes first

from tools import install_trial as trial

RATE = 0.001  # of the job's own rule, as in DeepSeek-V3
PRETRAINING = {"max_steps": 400, "learning_rate": 5e-3}
FINE_TUNING_RATE = 3e-4
NARROW_MODULE = "html.entities"
EARLY_STEPS, RESUMED_AT = 60, 10
ARMS = {"without paddle_qb": None, "default": {}, "balance=True": {"balance": True}}
STEPS_TO_DOUBLE = 10
GROWING = f"a limit that doubles every {STEPS_TO_DOUBLE} steps"


def reference_text() -> str:
    """Its topics quote each other, which would leak the held-out text."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(" ".join(each.split()) for each in paragraphs))


def growing_limit():
    """A callback for what `install` does not do: it lets a trained model's bias speed up."""
    from paddle_qb.balance.discovery import routed_layers
    from paddle_qb.callbacks.hooks import TrainerHooks

    class GrowingLimit(TrainerHooks):
        def on_step_begin(self, args, state, control, model, **_):
            for layer in routed_layers(model).values():
                layer.estimator.max_change = RATE * 2 ** (state.global_step / STEPS_TO_DOUBLE)

    return GrowingLimit()


def train(model, rows, folder, options, *, rate=RATE, resume=None, grows=False, **settings):
    """`options` are those of `install`, or None for the stock job."""
    import paddle_qb as qb

    with contextlib.redirect_stdout(io.StringIO()):
        trainer = trial.new_trainer(model, rows, folder, rate=rate, **settings)
        if options is not None:
            qb.install(trainer, **options)
        if grows:
            trainer.add_callback(growing_limit())
        trainer.train(resume and str(resume))
    return model


def fine_tune(seed: int, steps: int, folder: Path) -> dict[tuple[float, str], list[float]]:
    """For each rate and arm: both held-out losses, the late MaxVio, and the bias's largest move."""
    broad, broad_held_out = trial.split(reference_text())
    narrow, held_out = trial.split(Path(importlib.util.find_spec(NARROW_MODULE).origin).read_text())
    base = train(trial.new_model(seed), broad, folder, {}, seed=seed, **PRETRAINING)
    weights = {name: tensor.numpy() for name, tensor in base.state_dict().items()}
    results = {}
    for rate in 0.0, RATE:
        for arm, options in (ARMS | ({GROWING: {}} if rate else {})).items():
            model, served = trial.new_model(seed), trial.new_model(seed)
            model.set_state_dict(weights)
            settings = {"max_steps": steps, "learning_rate": FINE_TUNING_RATE, "seed": seed}
            train(model, narrow, folder, options, rate=rate, grows=arm == GROWING, **settings)
            served.set_state_dict({name: x.numpy() for name, x in model.state_dict().items()})
            moved = trial.biases(model) - trial.biases(base)
            results[rate, arm] = [
                trial.loss_on(served, held_out),
                trial.loss_on(served, broad_held_out),
                trial.max_vios(model)[-10:].mean(),
                np.ptp(moved, axis=1).max() / 2,
            ]
    return results


def report_fine_tuning(seeds: int, steps: int, folder: Path) -> bool:
    runs = [fine_tune(seed, steps, folder) for seed in range(seeds)]
    print(f"\n{steps} steps of fine-tuning; mean ± standard deviation of {seeds} seeds\n")
    print(
        "| Job's own rate | Arm | Held-out loss | Less the stock job's | The same on the "
        "pretraining text | MaxVio, last 10 steps | Bias moved by |\n|---|---|---|---|---|---|---|"
    )
    is_harmless = True
    for rate, arm in runs[0]:
        ours, stock = (np.array([run[rate, x] for run in runs]) for x in (arm, "without paddle_qb"))
        more = (ours - stock)[:, :2].T
        cells = [f"{each.mean():+.4f} ± {each.std(ddof=1):.4f}" for each in more]
        print(
            f"| {rate:g} | {arm} | {ours[:, 0].mean():.4f} ± {ours[:, 0].std(ddof=1):.4f} | "
            f"{' | '.join(cells)} | {ours[:, 2].mean():.2f} | {ours[:, 3].mean():.3f} |"
        )
        if rate and not stock[:, 3].all():
            raise SystemExit("The stock job's own rule did not move its bias.")
        # The arms of one seed share their weights and batches, so their differences are compared.
        if arm == "default" and more[0].mean() > more[0].std(ddof=1):
            is_harmless = False
    return is_harmless


def pretrain_early(folder: Path, options: dict | None, resume: Path | None = None) -> np.ndarray:
    """The MaxVio of each step that it runs. Unless resumed, it saves in `folder`."""
    settings = PRETRAINING | {"max_steps": EARLY_STEPS}
    if resume is None:
        settings |= {"save_strategy": "steps", "save_steps": RESUMED_AT}
    rows, _ = trial.split(reference_text())
    return trial.max_vios(
        train(trial.new_model(0), rows, folder, options, resume=resume, **settings)
    )


def report_pretraining(folder: Path, release: Path | None) -> bool:
    runs = {arm: pretrain_early(folder / arm, options) for arm, options in ARMS.items()}
    checkpoint = f"checkpoint-{RESUMED_AT}"
    runs["default, resumed"] = pretrain_early(folder, {}, folder / "default" / checkpoint)
    pairs = [("default", "balance=True"), ("default, resumed", "balance=True")]
    if release:
        command = [sys.executable, __file__, "--release", release, "--as-release", folder / "old"]
        subprocess.run(command, check=True, timeout=600)
        runs["the release"] = np.load(folder / "old" / "max_vios.npy")
        pairs.append(("default, from its checkpoint", "balance=True, from its checkpoint"))
        for arm, options in zip(pairs[-1], ({}, {"balance": True}), strict=True):
            runs[arm] = pretrain_early(folder, options, folder / "old" / checkpoint)
    late = {arm: each[RESUMED_AT - EARLY_STEPS :] for arm, each in runs.items()}
    print(f"\nPretraining from fresh weights; resumes begin after step {RESUMED_AT}\n")
    print(f"| Arm | Mean MaxVio, steps 1 to {RESUMED_AT} | Steps to {EARLY_STEPS} |\n|---|---|---|")
    for arm, each in runs.items():
        early = f"{each[:RESUMED_AT].mean():.3f}" if len(each) == EARLY_STEPS else ""
        print(f"| {arm} | {early} | {late[arm].mean():.3f} |")
    return all((late[default] == late[full_pace]).all() for default, full_pace in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40, help="of fine-tuning")
    parser.add_argument("--only", choices=["fine-tuning", "pretraining"])
    parser.add_argument(
        "--release",
        type=lambda x: Path(x).resolve(),
        help="a built checkout of an earlier paddle_qb",
    )
    parser.add_argument("--as-release", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("a spread needs at least two seeds")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", UserWarning)  # Paddle gives one at every checkpoint.
    fleet.init(
        is_collective=True
    )  # Without it the framework's rule does nothing, and cannot resume.
    if args.as_release:
        sys.path.insert(0, str(args.release))
        if not Path(importlib.import_module("paddle_qb").__file__).is_relative_to(args.release):
            parser.error(f"{args.release} holds no paddle_qb")
        np.save(args.as_release / "max_vios.npy", pretrain_early(args.as_release, {}))
        return 0
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "pretraining":
            passed &= report_fine_tuning(args.seeds, args.steps, Path(folder))
        if args.only != "fine-tuning":
            passed &= report_pretraining(Path(folder), args.release)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
