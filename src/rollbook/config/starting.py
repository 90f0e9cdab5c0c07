"""Which experiment applies where the user has named none.

A new project starts on the demo, whose tiny limits and sizes fit its own tasks and model alone.
"""

import filecmp
from collections.abc import Mapping
from pathlib import Path

from rollbook.config.bundle import bundled

_POOLS = ("tasks", "tasks.path", "tasks.source", "tasks.environment", "tasks.mix")
_AGENT_TASKS = ("swe", "scale_swe", "combined_0630", "harbor", "workspace_four")


def _is_demo_as_shipped() -> bool:
    copies = filter(Path.is_file, map(Path, ("conf/config.yaml", "conf/experiment/demo.yaml")))
    return all(filecmp.cmp(copy, bundled(str(copy)), shallow=False) for copy in copies)


def in_place_of_the_demo(given: Mapping[str, object]) -> str | None:
    """Return the experiment that fits these overrides, or None if the demo stays."""
    has_pool = any(
        value and (key, value) != ("tasks", "repair")
        for key, value in given.items()
        if key in _POOLS or key.startswith("tasks.mix.")
    )
    has_endpoint = "openai" in (given.get("sampler"), given.get("sampler.kind"))
    # Whoever evaluates on a run's held-out tasks expects that run's rate, and so its limits.
    has_model = given.get("tasks.heldout") == "all" and bool({"model", "model.name"} & {*given})
    if not (has_pool or has_endpoint or has_model) or not _is_demo_as_shipped():
        return None
    return "agent" if given.get("tasks") in _AGENT_TASKS else "blank"
