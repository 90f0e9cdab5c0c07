"""The one definition of the pipeline: which jobs an experiment needs, and each one's key."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from rollbook.config.cluster import Stage
from rollbook.config.compose import Experiment, compose
from rollbook.config.forks import cut_at, resolve_forks
from rollbook.config.megatron import cudnn_obstacle
from rollbook.config.model import ModelConfig
from rollbook.config.schema import Config
from rollbook.config.section import Section
from rollbook.config.training import ForkConfig, RftConfig
from rollbook.environments.kinds import catalogue_of
from rollbook.errors import InputError, UnresolvedError
from rollbook.model.identity import model_identity
from rollbook.pipeline.job import ALL_STAGES, KEY_PREFIX, RESULTS, Job
from rollbook.pipeline.model_facts import layers_of
from rollbook.pipeline.routing_replay import with_routing_replay
from rollbook.pipeline.tool_format import with_tool_format
from rollbook.progress import log
from rollbook.record.episode import MODEL, is_arms_own
from rollbook.store.hashing import value_sha256
from rollbook.tasks.identity import pool_identity
from rollbook.training.data.location import data_identity, locate_data
from rollbook.training.teacher.identity import teacher_identity


class Plan(BaseModel):
    config: Config
    arms: dict[str, Config]
    jobs: dict[str, Job]
    """By key; a job comes after those that it reads."""

    def of(self, stage: Stage) -> list[Job]:
        return [job for job in self.jobs.values() if job.stage == stage]

    def until(self, stage: Stage) -> list[Job]:
        stages = ALL_STAGES[: ALL_STAGES.index(stage) + 1]
        return [job for earlier in stages for job in self.of(earlier)]

    def input(self, job: Job, role: str) -> Job:
        return self.jobs[job.inputs[role]]


def parse_plan(text: bytes) -> Plan:
    """Every job reads the whole plan, so a config that jobs share is validated once."""
    plan = from_json(text)
    validate = cache(Config.model_validate_json)
    for job in plan["jobs"].values():
        job["config"] = validate(to_json(job["config"]))
    return Plan.model_validate(plan)


def exported_steps(config: Config) -> list[int]:
    """The steps whose weights are kept and evaluated."""
    steps, interval = config.train.steps, config.eval.interval
    shared = config.train.fork.step if config.train.fork else 0
    periodic = range(interval, steps, interval) if interval else ()
    return [*(step for step in periodic if step > shared), steps]


def _extent(config: Config) -> dict[str, Any]:
    return {
        "train": {"steps": config.train.steps, "max_empty_steps": config.train.max_empty_steps},
        "evaluated on the way": exported_steps(config)[:-1],
    }


def _sections(config: Config, *names: str) -> dict[str, Any]:
    return {name: found for name in names if (found := getattr(config, name).identity())}


def _asks_for_cudnn(config: Config) -> bool:
    """Tell whether `delta_net_kernel=auto` means cuDNN's kernel, and not the loop."""
    settings, model = config.learner.megatron, config.model
    if settings.delta_net_kernel != "auto":
        return False
    heads = layers_of(model, "learner.megatron.delta_net_kernel").recurrent_heads
    return bool(heads) and not cudnn_obstacle(settings, heads, model.precision != "fp32")


def _behind_an_endpoint(config: Config) -> Config:
    """No local model has a part, and calls are the API's own, which can carry any tool."""
    endpoint = config.sampler.openai
    if not config.eval.only:
        raise InputError(
            "sampler=openai gives messages and no tokens, so RFT and RL cannot sample with it; "
            "use `rollbook eval`, or eval.only=true"
        )
    if config.harness.agent:
        raise InputError("sampler=openai plays the built-in loop only; unset harness.agent")
    if not (endpoint.url and endpoint.model):
        raise InputError("sampler=openai needs sampler.openai.url and sampler.openai.model")
    model = ModelConfig(
        name=endpoint.model,
        revision=endpoint.revision,
        chat_template_kwargs=config.model.chat_template_kwargs,
    )
    harness = config.harness.model_copy(update={"tool_format": "hermes"})
    return config.model_copy(update={"model": model, "harness": harness})


class _Planner:
    def __init__(self, *, dry_run: bool) -> None:
        self._dry_run = dry_run
        self._identities: dict[str, Any] = {}
        self._runs: dict[tuple[str, int], Job] = {}
        self.jobs: dict[str, Job] = {}
        self._existing = cache(_existing_folders)

    def add(
        self,
        stage: Stage,
        name: str,
        config: Config,
        settings: dict[str, Any],
        inputs: dict[str, Job],
        *,
        arm: str | None = None,
        seed: int | None = None,
        checkpoint: str | None = None,
        extent: dict[str, Any] | None = None,
    ) -> Job:
        """`extent` says how far a run goes: it is in the key, and not in the lineage key."""
        keys = {role: job.key for role, job in inputs.items()}
        lineage = {"stage": stage, "seed": seed, "inputs": keys, **settings}
        identity = lineage | ({"extent": extent} if extent else {})
        key = value_sha256(identity)
        if key not in self.jobs:
            label = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:80]
            label += "" if seed is None else f"-seed{seed}"
            prefix = key[:KEY_PREFIX]
            self.jobs[key] = Job(
                stage=stage,
                key=key,
                lineage_key=value_sha256(lineage),
                identity=identity,
                # The name is for people. A result under another name is still this job's.
                folder=self._existing(stage).get(prefix, RESULTS / stage / f"{label}-{prefix}"),
                inputs=keys,
                config=config,
                seed=seed,
                checkpoint=checkpoint,
                arms=[],
            )
        if arm is not None and arm not in self.jobs[key].arms:
            self.jobs[key].arms.append(arm)
        return self.jobs[key]

    def _identify(self, identity: Callable[[Any], Any], section: Section) -> Any:
        """Once for each plan, since it may walk a repository for every task."""
        if (settings := section.model_dump_json()) not in self._identities:
            try:
                self._identities[settings] = identity(section)
            except UnresolvedError as error:
                if not self._dry_run:
                    raise
                self._identities[settings] = {"unresolved": settings}
                log.warning("not resolved, so its jobs are listed under stand-in keys: %s", error)
        return self._identities[settings]

    def resolve(self, config: Config) -> Config:
        if config.sampler.kind == "openai":
            return _behind_an_endpoint(config)
        try:
            resolved = with_tool_format(config)
            return resolved if config.eval.only else with_routing_replay(resolved)
        except UnresolvedError as error:
            if not self._dry_run:
                raise
            log.warning("not resolved, so its jobs are listed under stand-in keys: %s", error)
            return config

    def add_arm(self, arm: str, config: Config) -> None:
        for key, value in config.tasks.sources.items():
            source = config.tasks.mix.get(key.removeprefix("tasks.mix.").removesuffix(".path"))
            own = source and source.reward
            if (own or config.grading.reward) and (catalogue := catalogue_of(value)):
                setting = f"{key.removesuffix('.path')}.reward" if own else "grading.reward"
                raise InputError(
                    f"{setting} cannot grade the {catalogue.name} tasks of {key}; unset it"
                )
        checked = ("grading", "sandbox") if config.tasks.validation != "none" else ()
        identity = self._identify(pool_identity, config.tasks)
        pool = {"pool": identity, **_sections(config, "tasks", *checked)}
        tasks = self.add("tasks", "pool", config, pool, {}, arm=arm)
        for seed in config.seeds:
            if config.eval.only:
                self._add_evaluation(arm, config, seed, MODEL, {"tasks": tasks})
            else:
                self._add_run(arm, config, seed, tasks)

    def _add_stem(self, fork: ForkConfig, seed: int) -> Job:
        """The parent's run, cut at the fork. So a fork's key ignores how far its parent goes on."""
        run = self._runs[fork.arm, seed]
        config = cut_at(run.config, fork.step)
        settings = {name: value for name, value in run.identity.items() if name != "extent"}
        inputs = {role: self.jobs[key] for role, key in run.inputs.items()}
        name = f"{fork.arm}-to-step-{fork.step}"
        return self.add("train", name, config, settings, inputs, seed=seed, extent=_extent(config))

    def _rollouts(self, config: Config) -> dict[str, Any]:
        """Return the settings that shape an episode."""
        if config.sampler.kind == "openai":
            return _sections(config, "model", "harness", "sandbox", "sampler")
        return {
            "weights": self._identify(model_identity, config.model),
            "max_in_flight": config.schedule.max_in_flight,  # It decides who shares a batch.
            **_sections(config, "model", "harness", "sandbox"),
            **({"sampler": own} if (own := config.sampler.identity("openai")) else {}),
        }

    def _add_run(self, arm: str, config: Config, seed: int, tasks: Job) -> None:
        own: dict[str, Any] = {"arm": arm, "seed": seed}
        learning = self._rollouts(config) | _sections(config, "grading", "learner")
        if config.learner.kind == "megatron" and self._identify(_asks_for_cudnn, config):
            learning["delta_net_kernel"] = "auto"
        init: dict[str, Job] = {}
        settings = learning | _sections(config, "algorithm", "schedule")
        settings["train"] = config.train.identity("steps", "max_empty_steps", "fork")
        if distillation := config.algorithm.distillation:
            settings["teacher"] = self._identify(teacher_identity, distillation)
        stem: dict[str, Job] = {}
        if fork := config.train.fork:
            if (fork.arm, seed) not in self._runs:
                raise InputError(f"arm {arm}: train.fork.arm: {fork.arm} trains nothing")
            stem["parent"] = self._add_stem(fork, seed)
            settings["fork"] = {"run_id": stem["parent"].run_id, "step": fork.step}
            if rft := stem["parent"].inputs.get("weights"):
                init["weights"] = self.jobs[rft]
                self.jobs[rft].arms.append(arm)
        elif config.rft.enabled:
            warm_up = learning | _sections(config, "rft")
            if config.rft.data:
                warm_up["data"] = self._identify(_data_identity, config.rft)
            init["weights"] = self.add("rft", "rft", config, warm_up, {"tasks": tasks}, **own)
        inputs = {"tasks": tasks} | init | stem
        train = self.add("train", arm, config, settings, inputs, extent=_extent(config), **own)
        self._runs[arm, seed] = train

        evaluated: dict[str, dict[str, Job]] = {}
        if config.eval.base and init:
            evaluated["base"] = {}
        if not config.eval.skip_first_step and (init or config.eval.base):
            evaluated["rft" if init else "base"] = init
        evaluated |= {f"step-{step}": {"weights": train} for step in exported_steps(config)}
        for checkpoint, weights in evaluated.items():
            self._add_evaluation(arm, config, seed, checkpoint, {"tasks": tasks} | weights)

    def _add_evaluation(
        self, arm: str, config: Config, seed: int, checkpoint: str, inputs: dict[str, Job]
    ) -> None:
        name = f"{arm}-{checkpoint}" if is_arms_own(checkpoint) else checkpoint
        own: dict[str, Any] = {"arm": arm, "seed": seed, "checkpoint": checkpoint}
        # With the grader, so that an episode id never has two verdicts.
        settings = self._rollouts(config) | _sections(config, "grading")
        settings["checkpoint"] = checkpoint
        settings["eval"] = config.eval.identity("only", "interval", "skip_first_step", "base")
        dump = self.add("dump", name, config, settings, inputs, **own)
        self.add("grade", name, config, {}, {"tasks": inputs["tasks"], "dump": dump}, **own)


def _data_identity(config: RftConfig) -> dict[str, str]:
    return data_identity(locate_data(config.data or "", RESULTS))


def _existing_folders(stage: Stage) -> dict[str, Path]:
    return {folder.name[-KEY_PREFIX:]: folder for folder in sorted((RESULTS / stage).glob("[!.]*"))}


def _check_comparison(experiment: Experiment) -> None:
    """Now, and not once every arm has been trained."""
    analysis, arms = experiment.config.analysis, experiment.arms
    if analysis.baseline is not None and analysis.baseline not in arms:
        raise InputError(f"analysis.baseline: no arm is called {analysis.baseline}: {[*arms]}")
    for window, *sides, _, _ in experiment.config.selection.paired_windows:
        if unknown := [side for side in sides if side not in arms]:
            place = f"selection.paired_windows, window {window}"
            raise InputError(f"{place}: no arm is called {unknown[0]}: {[*arms]}")
    samplers = [config.sampler for config in arms.values()]
    if any(s.openai.identity() for s in samplers) and all(s.kind != "openai" for s in samplers):
        raise InputError("sampler.openai is set, but another sampler would run; add sampler=openai")
    for arm, config in arms.items():
        if config.eval.only:
            if analysis.step is not None:
                raise InputError(f"analysis.step: arm {arm} has no steps; set it to null")
        elif analysis.step is not None and analysis.step not in exported_steps(config):
            raise InputError(
                f"analysis.step: arm {arm} is evaluated at steps {exported_steps(config)}, "
                f"not at {analysis.step}; see eval.interval"
            )


def make_plan(overrides: Sequence[str], *, dry_run: bool = False) -> Plan:
    """A dry run's plan may have stand-in keys, and must not be run."""
    experiment, planner = compose(overrides), _Planner(dry_run=dry_run)
    _check_comparison(experiment)
    arms = {arm: planner.resolve(config) for arm, config in resolve_forks(experiment.arms).items()}
    for arm, config in arms.items():
        planner.add_arm(arm, config)
    config, name = experiment.config, experiment.config.experiment
    members = {
        f"{job.stage}-{job.key[:KEY_PREFIX]}": job
        for job in planner.jobs.values()
        if job.stage != "dump"  # Its graded copy stands for it.
    }
    labels = {"title": name, "arms": {role: sorted(job.arms) for role, job in members.items()}}
    archive = planner.add("archive", name, config, labels | _sections(config, "archive"), members)
    trains = any(job.stage == "train" for job in members.values())
    if trains and config.selection.target_groups is not None:
        planner.add("selection", name, config, _sections(config, "selection"), {"archive": archive})
    planner.add("analysis", name, config, _sections(config, "analysis"), {"archive": archive})
    return Plan(config=config, arms=arms, jobs=planner.jobs)
