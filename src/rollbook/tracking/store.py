"""This module opens an MLflow store, and turns whatever goes wrong with it into one line."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from filelock import FileLock

from rollbook.config.redact import HIDDEN, without_secrets
from rollbook.errors import RollbookError
from rollbook.store.atomic import atomic, remove_leftovers
from rollbook.store.hashing import value_sha256

_LOCK_SECONDS = 60
_ARTIFACTS = "mlruns"
# MLflow's own defaults go on retrying for minutes. The next update is retry enough.
_HTTP_BOUNDS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


@contextmanager
def connect(uri: str) -> Iterator[tuple[Any, Path | None]]:
    """Yield an `MlflowClient` and, for SQLite, the artifact folder, with the store locked."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # Ending a run on a server would print its URL, password included.
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    # A pooled connection would go on writing to a SQLite file that has been deleted.
    defaults = {"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"} if _is_sqlite(uri) else {}
    for name, value in (_HTTP_BOUNDS | defaults).items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    # Only now, as the import sets MLflow's level. Its log lines can hold the URI's password.
    for name in ("mlflow", "alembic", "urllib3.connectionpool"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        if _is_sqlite(uri):
            with _locked_sqlite(uri) as (absolute_uri, file):
                yield MlflowClient(absolute_uri), file.parent / _ARTIFACTS
        else:
            yield MlflowClient(uri), None
    except RollbookError:
        raise
    except Exception as error:  # MLflow passes on the errors of every driver and artifact store.
        raise RollbookError(_message(uri, error)) from None


def artifact_location(artifacts: Path, experiment: str) -> str:
    return (artifacts / value_sha256(experiment)[:12]).as_uri()


def is_left_behind(location: str, artifacts: Path, experiment: str) -> bool:
    """Tell whether rollbook chose this artifact location while the store was somewhere else."""
    here = artifact_location(artifacts, experiment)
    ending = "/".join(here.split("/")[-2:])
    return location != here and location.startswith("file:") and location.endswith(f"/{ending}")


def _is_sqlite(uri: str) -> bool:
    return re.match(r"sqlite(\+\w+)?:", uri) is not None


@contextmanager
def _locked_sqlite(uri: str) -> Iterator[tuple[str, Path]]:
    from mlflow import MlflowClient
    from sqlalchemy import make_url

    url = make_url(uri)
    if not url.database or url.database == ":memory:":
        raise ValueError("a SQLite store needs a file, as in sqlite:///mlflow.db")
    file = Path(url.database).resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock", timeout=_LOCK_SECONDS):
        if not file.exists() or not file.stat().st_size:
            remove_leftovers(file)
            # MLflow's migrations are not one transaction: a kill among them would leave a store
            # that never opens again. So it is made elsewhere, and appears whole.
            with tempfile.TemporaryDirectory() as folder, atomic(file) as scratch:
                MlflowClient(f"sqlite:///{folder}/new.db").search_experiments(max_results=1)
                shutil.copyfile(f"{folder}/new.db", scratch)
        yield url.set(database=str(file)).render_as_string(), file


def _message(uri: str, error: BaseException) -> str:
    # The innermost error is the cause, such as a refused connection. The outer ones repeat the URL.
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    cause = without_secrets(f"{type(error).__name__}: {error}")
    if login := re.search(r"://[^/:]*:(.+)@", uri):
        # A URL parser that trips over a password quotes pieces of it.
        password = login[1]
        pieces = {password, unquote(password), *re.split(r"[/?#@:\s]", password)} - {""}
        for piece in sorted(pieces, key=len, reverse=True):
            cause = cause.replace(piece, HIDDEN)
        uri = uri.replace(login[0], f"://{HIDDEN}@")
    return " ".join(
        f"MLflow at {without_secrets(uri)} was not updated ({cause[:300]}); check tracking.uri. "
        "Nothing is lost: the next update fills it from the record".split()
    )
