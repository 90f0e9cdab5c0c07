"""What commands say about a stored sample, in a form that a later release must still give."""

import io
import json
import shlex
from contextlib import redirect_stdout

from rollbook.cli.main import main

_BY_RUN = """SELECT run_id, split, fate, count(*) AS n, sum(reward) AS reward,
sum(list_sum(token_ids)) AS ids, sum(list_sum(learner_logprobs)) AS logprobs
FROM episodes JOIN segments USING (episode_id, run_id) GROUP BY ALL ORDER BY ALL"""

COMMANDS = {
    "verify": "verify .",
    "status": "status experiment=toy on_code_change=keep",
    "sql": f"sql results {shlex.quote(_BY_RUN)}",
    "sql on the import": "sql imported 'SELECT * EXCLUDE (file_time) FROM episodes ORDER BY 1'",
    "compare on the import": "compare imported",
    "diff": "diff results/archive results/archive --arm main --arm fast",
    "select": "select results/archive --out {out} selection.target_groups=3",
    "prevalence": "prevalence {selection} 'k > 0'",
    "export combo2": "export results --format combo2 --out {out}",
    "export atif": "export results/archive --format atif --out {out} --where 'step = 1'",
    "export sft": "export imported --format sft --include-eval --out {out}",
    "import": "import dump --out {out}",
}

ENDPOINT = (
    *("eval.only=true", "eval.samples=1", "tracking.enabled=false"),
    *("tasks.path=games.jsonl", "tasks.environment=riddles:Boxes", "tasks.heldout=all"),
)
"""The evaluation that an endpoint answered, under `experiment=blank`."""

# Prose, and what follows the clock, the code or the machine. These keys must only stay there.
_FREE = {
    *("reason", "message", "limitations", "analysis_limitations", "state", "bytes"),
    *("created_at_unix", "git_head", "python", "script_sha256", "tar_version", "zstd_version"),
}


def steady(value):
    if isinstance(value, dict):
        return {key: None if key in _FREE else steady(item) for key, item in value.items()}
    return [steady(item) for item in value] if isinstance(value, list) else value


def ask(*words):
    with redirect_stdout(io.StringIO()) as printed:
        assert main([*map(str, words), "--json"]) == 0
    return json.loads(printed.getvalue())


def answer(name, project):
    """Call it in the folder `project`. What a command writes goes beside that folder."""
    (selection,) = project.glob("results/selection/*")
    command = COMMANDS[name].format(
        out=shlex.quote(f"../out/{name}"), selection=selection.relative_to(project)
    )
    return steady(ask(*shlex.split(command)))
