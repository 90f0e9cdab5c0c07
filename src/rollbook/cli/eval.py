"""`rollbook eval`."""

import argparse

from rollbook.analysis.summary import format_summary
from rollbook.cli.experiment import add_overrides
from rollbook.cli.output import add_json_flag, print_json
from rollbook.cli.run import add_placement, print_pending, read_metrics, run_jobs
from rollbook.config.overrides import with_params
from rollbook.pipeline.plan import Plan, make_plan
from rollbook.pipeline.state import assess
from rollbook.progress import log

_DEFAULTS = ("tasks.heldout=all", "analysis.step=null")
"""They come after the experiment's settings and `params.yaml`, and before the user's overrides."""


def arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_placement(parser)
    add_json_flag(parser)


def _say_what_is_reused(plan: Plan) -> None:
    """Nothing shows that an endpoint's weights have changed, so no key can hold them."""
    states = assess(plan)
    for job in plan.of("dump"):
        state = states[job.key]
        if job.config.sampler.kind == "openai" and state.state == "done" and state.manifest:
            log.warning(
                "%s has the replies of %s, and is not asked again; "
                "if its weights have changed, give sampler.openai.revision a new label",
                *(job.config.sampler.openai.model, state.manifest.created_at),
            )


def main(args: argparse.Namespace) -> None:
    overrides = with_params([*_DEFAULTS, *args.overrides, "eval.only=true"])
    plan = make_plan(overrides, dry_run=args.dry_run)
    if args.dry_run:
        print_pending(plan, "analysis", as_json=args.json)
        return
    _say_what_is_reused(plan)
    run_jobs(plan, "analysis", args.profile, args.cores)
    metrics = read_metrics(plan)
    if args.json:
        print_json(metrics)
        return
    (archive,), (analysis,) = plan.of("archive"), plan.of("analysis")
    print(format_summary(metrics, details=True))
    print(f"\nArchive: {archive.folder}\nReport: {analysis.folder / 'report.html'}")
