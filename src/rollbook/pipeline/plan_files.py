"""Plans as files, from which jobs read them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rollbook.pipeline.job import WORK
from rollbook.pipeline.plan import Plan
from rollbook.store.atomic import atomic
from rollbook.store.hashing import value_sha256

PLAN_VARIABLE = "ROLLBOOK_PLAN"
"""The variable that names the plan's file for Snakemake, so that the plan is composed only once."""


def plan_path(plan: Plan) -> Path:
    return WORK / "plans" / f"{value_sha256(plan.model_dump_json())[:16]}.json"


def plan_lock(plan_file: Path) -> Path:
    """Return the lock that Snakemake holds during a plan, since it deletes manifests unasked."""
    return WORK / "locks" / f"plan-{plan_file.stem}"


def save_plan(plan: Plan) -> Path:
    with atomic(path := plan_path(plan)) as scratch:
        scratch.touch(0o600)  # The tracking URI may hold a password.
        scratch.write_text(plan.model_dump_json(), encoding="utf-8")
    return path


def saved_plans(project: Path = Path()) -> Iterator[tuple[Path, Plan]]:
    """Yield the plans that have run in the project, and that this release can still read."""
    for path in sorted((project / WORK / "plans").glob("[!.]*.json")):
        with suppress(OSError, ValueError):
            yield path, Plan.model_validate_json(path.read_bytes())
