"""The callback that `install` gives a Trainer. It adapts to the job that it finds there."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from paddle_qb.balance.discovery import Model, routed_layers
from paddle_qb.callbacks import pace
from paddle_qb.callbacks.balancing import QuantileBalancingCallback
from paddle_qb.callbacks.pace import Choice, History, Pace
from paddle_qb.integrations import estimator_state
from paddle_qb.integrations import trainer as framework
from paddle_qb.integrations.adapter import Options
from paddle_qb.integrations.attachment import attach_gates, has_unbalanced_routers
from paddle_qb.integrations.export import keep_routes_in_exports
from paddle_qb.integrations.job import Job, describe, merged
from paddle_qb.log import get_logger
from paddle_qb.parallel.objects import from_each_stage, from_every_rank, from_rank_0


class InstalledCallback(QuantileBalancingCallback):
    """Chooses the pace twice: when installed, and after the Trainer has loaded its checkpoint.

    Args:
        attachment: the options of `attach`, or None to keep those of routers that are attached.
        balance: at full pace, whatever the job.
        from_yaml: whether a YAML job installed it, whose bias update rate is one of its arguments.
    """

    def __init__(
        self, attachment: Options | None, *, balance: bool, from_yaml: bool, **options: Any
    ) -> None:
        super().__init__(**options)
        self._attachment = attachment
        self._from_yaml = from_yaml
        self._asked = pace.OBSERVED if attachment and attachment.observe else None
        self._asked = pace.FULL if balance else self._asked
        self._choice = pace.FULL
        self._was_trained = False  # Kept, as sharding stage 3 releases the weights that show it.
        self._set_aside: dict[int, Any] = {}  # the framework's bias callbacks, by list position
        self._frozen_names: list[str] = []  # the layers that we froze since they cannot observe

    def join(self, trainer: Any) -> None:
        """Attach to the Trainer's model, and take the place of any earlier callback of ours."""
        earlier = [each for each in framework.callbacks_of(trainer) if _is_ours(each)]
        for each in earlier:
            if isinstance(each, InstalledCallback):
                self._set_aside, self._frozen_names = each._set_aside, each._frozen_names
        job = self._job_of(trainer, from_each_stage)
        self._was_trained = job.is_trained
        choice = self._asked or pace.choose(
            job, None, rate_is_zero=self._rate_is_zero(trainer, job)
        )
        if self._observes(job, choice) or self._attachment or not _is_balanced(trainer.model):
            self._attach(trainer.model, job, choice)
        self._follow(choice, trainer, job, without=earlier)

    def on_train_begin(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        caller = framework.calling_trainer()
        if caller is None or self not in framework.callbacks_of(caller.trainer):
            super().on_train_begin(args, state, control, **kwargs)
            return
        trainer, set_aside = caller.trainer, list(self._set_aside.values())
        came_trained = None if self._asked == pace.OBSERVED else self._suit(caller, args, state)
        super().on_train_begin(args, state, control, **kwargs)
        for rule in set_aside:
            # The Trainer is iterating over its old list, so it would skip a restored callback.
            if rule in framework.callbacks_of(trainer):
                rule.on_train_begin(args, state, control, **kwargs)
        if came_trained is not None:
            for layer in routed_layers(trainer.model).values():
                layer.came_trained = came_trained
        replaced = "".join(f" It replaces {type(x).__name__}." for x in self._set_aside.values())
        get_logger().info("%s%s", self._choice.line, replaced)

    def on_step_begin(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        """`freeze_at_step` also stops the job's own rule, if that runs in place of ours."""
        must_stop = self._choice.pace is Pace.OWN_RULE and not self._set_aside
        is_due = must_stop and self._is_past_freeze(state.global_step + 1)
        if is_due and (caller := framework.calling_trainer()):
            self._arrange_callbacks(caller.trainer, keep_rules=False)

    def _suit(self, caller: framework.Caller, args: Any, state: Any) -> bool | None:
        """Makes the final choice of pace, the same on all ranks.

        Returns whether the model came trained, or None if that is unknown.
        """
        trainer, history = caller.trainer, None
        job = self._job_of(trainer, from_every_rank, is_loaded=bool(caller.resume_from_checkpoint))
        if state.global_step > 0:
            # A job that balanced and kept no history, as under paddle_qb 0.2, had the full pace.
            was_balanced = estimator_state.is_saved_in(
                framework.resumed_folder(caller, args, state)
            )
            history = History.load(state) or (History(Pace.FULL) if was_balanced else None)
        rate_is_zero = self._rate_is_zero(trainer, job)
        choice = self._asked or pace.choose(job, history, rate_is_zero=rate_is_zero)
        choice, history = from_rank_0((choice, history))
        if choice.balances != self._choice.balances and not job.is_balanced_by_hand:
            self._attach(trainer.model, job, choice)
        self._follow(choice, trainer, job)
        if choice.pace is not Pace.LEFT_ALONE:  # Such a job's checkpoints stay the stock job's.
            History(choice.pace, rate_is_zero).save(state)
        had_full_pace = history is not None and history.pace is Pace.FULL
        if had_full_pace:
            keep_routes_in_exports(trainer.model)
        elif job.is_balanced_by_hand and choice.balances:
            return None  # A `Balancer` counts its own steps, which shows whether it is trained.
        return job.is_trained and not (had_full_pace and choice.balances)

    def _job_of(
        self, trainer: Any, gather: Callable[[Job], list[Job]], *, is_loaded: bool = False
    ) -> Job:
        rules = filter(framework.writes_bias, self._framework_callbacks(trainer))
        job = describe(trainer.model, list(rules), getattr(trainer, "optimizer", None))
        args = getattr(trainer, "args", None)
        if getattr(args, "freeze_training", False):
            job = job._replace(rates=frozenset())
        job = job._replace(is_trained=job.is_trained or is_loaded or self._was_trained)
        return merged(gather(job))

    def _rate_is_zero(self, trainer: Any, job: Job) -> bool:
        if rules := list(filter(framework.writes_bias, self._framework_callbacks(trainer))):
            return any(map(framework.has_rate_zero, rules))
        # The bias callback holds the rate, but a workflow adds it only for some configs.
        has_rate = self._from_yaml and not job.uses_quantile_balancing
        return has_rate and framework.is_yaml_job_at_rate_zero(trainer.args)

    def _observes(self, job: Job, choice: Choice) -> bool:
        """Routers that the user chose to balance stay attached, and are frozen instead."""
        return choice == pace.OBSERVED or not (choice.balances or job.is_balanced_by_hand)

    def _attach(self, model: Model, job: Job, choice: Choice) -> None:
        options = (self._attachment or Options())._replace(observe=self._observes(job, choice))
        attach_gates(model, options, by_hand=job.is_balanced_by_hand)

    def _follow(
        self, choice: Choice, trainer: Any, job: Job, *, without: Iterable[Any] = ()
    ) -> None:
        self._choice, observes = choice, self._observes(job, choice)
        were_frozen, self._frozen_names = self._frozen_names, []
        for name, layer in routed_layers(trainer.model).items():
            if layer.estimator and layer.bias:
                layer.estimator.max_change = choice.max_change
                if name in were_frozen:
                    layer.bias.frozen = False
                if not (choice.balances or observes or layer.bias.frozen):
                    layer.bias.frozen = True
                    self._frozen_names.append(name)
        framework.put_first(trainer, self, without=without)
        self._arrange_callbacks(trainer, keep_rules=observes)

    def _framework_callbacks(self, trainer: Any) -> list[Any]:
        """The Trainer's callbacks as they would be without us."""
        callbacks = [each for each in framework.callbacks_of(trainer) if not _is_ours(each)]
        for place, rule in self._set_aside.items():
            if rule not in callbacks:
                callbacks.insert(place, rule)
        return callbacks

    def _arrange_callbacks(self, trainer: Any, *, keep_rules: bool) -> None:
        ours = filter(_is_ours, framework.callbacks_of(trainer))
        others = self._framework_callbacks(trainer)
        rules = {place: each for place, each in enumerate(others) if framework.writes_bias(each)}
        self._set_aside = {} if keep_rules else rules
        kept = (each for place, each in enumerate(others) if place not in self._set_aside)
        framework.set_callbacks(trainer, [*ours, *kept])


def _is_ours(callback: Any) -> bool:
    return isinstance(callback, QuantileBalancingCallback)


def _is_balanced(model: Model) -> bool:
    """Whether every router is balanced already."""
    balances = any(layer.estimator for layer in routed_layers(model).values())
    here = balances, has_unbalanced_routers(model)
    has_some, lacks_some = zip(*from_each_stage(here), strict=True)
    return any(has_some) and not any(lacks_some)
