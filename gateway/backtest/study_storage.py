"""Where an Optuna study is kept: a journal file, or PostgreSQL to share it between machines."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from msgspec import Struct
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend

from gateway.algorithms.definition import Algorithm
from gateway.common.errors import UserError
from gateway.common.progress import track_wait

SCHEMA = "optuna"  # Optuna's `alembic_version` table must not meet the gateway's
ALGORITHM_KEY, RESULT_KEY = "algorithm", "result"
MAX_QUEUED_SUGGESTIONS = 100
CONNECT_TIMEOUT_SECONDS = 10
_JOURNAL_PREFIX = b'{"op_code":'
_SCHEMA_LOCK_KEY = 0x6F7074756E61

optuna.logging.set_verbosity(optuna.logging.ERROR)


class StudyLocation(Struct, frozen=True):
    storage: str  # the path of a journal file, or a postgresql:// URL
    name: str


@contextmanager
def open_storage(storage: str) -> Iterator[BaseStorage]:
    scheme, separator, address = storage.partition("://")
    if not separator:
        yield _open_journal(Path(storage))
        return
    if scheme.partition("+")[0] not in ("postgres", "postgresql"):
        raise UserError("the storage must be the path of a file, or a postgresql:// URL")
    try:
        with track_wait("the study's database"):
            database = _connect_postgres(f"postgresql+psycopg://{address}")
        try:
            yield database
        finally:
            database.engine.dispose()
    except sqlalchemy.exc.DBAPIError as error:
        raise UserError(f"the study's database failed: {error.orig}") from None


def _open_journal(path: Path) -> JournalStorage:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        # Optuna ignores an invalid last line, so it would append to any file of one line.
        is_journal = file.read(len(_JOURNAL_PREFIX)) in (b"", _JOURNAL_PREFIX)
    with suppress(ValueError, KeyError, TypeError):
        if is_journal:
            return JournalStorage(JournalFileBackend(str(path)))
    raise UserError(f"{path} is not an Optuna journal file, or it is damaged")


def _connect_postgres(url: str) -> RDBStorage:
    options = {"options": f"-csearch_path={SCHEMA}", "connect_timeout": CONNECT_TIMEOUT_SECONDS}
    try:
        engine = sqlalchemy.create_engine(url, connect_args=options, poolclass=sqlalchemy.NullPool)
    except ValueError, sqlalchemy.exc.ArgumentError:
        raise UserError("the storage URL must be postgresql://USER@HOST:PORT/DATABASE") from None
    with engine.connect() as connection:
        # Held until the connection closes: two machines must not create the tables together.
        connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_lock(_SCHEMA_LOCK_KEY)))
        connection.execute(sqlalchemy.schema.CreateSchema(SCHEMA, if_not_exists=True))
        connection.commit()
        return RDBStorage(url, engine_kwargs={"connect_args": options})


def enqueue_suggestion(
    study: optuna.Study, algorithm: Algorithm, values: Mapping[str, Any]
) -> None:
    """Make `values` the next trial. The sampler chooses the parameters that are left out."""
    resolved = algorithm.resolve_parameters(values)
    suggestion = {name.lower(): resolved[name.lower()] for name in values}
    for name in suggestion:
        if algorithm.parameters[name].min is None:
            raise UserError(f"{name} has no `min` and `max`, so it is not optimised")
    waiting = study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.WAITING])
    if len(waiting) >= MAX_QUEUED_SUGGESTIONS:
        raise UserError(f"{len(waiting)} suggestions are waiting, which is the limit")
    study.enqueue_trial(suggestion, skip_if_exists=True)


def suggest_parameters(location: StudyLocation, values: Mapping[str, Any]) -> None:
    """Add a suggestion to a study that another process runs, or that will be resumed."""
    with open_storage(location.storage) as storage:
        try:
            study = optuna.load_study(study_name=location.name, storage=storage)
            algorithm = Algorithm.model_validate(study.user_attrs[ALGORITHM_KEY])
        except KeyError:
            raise UserError("the study has not started yet; try again in a few seconds") from None
        if RESULT_KEY in study.user_attrs:
            raise UserError("the study has finished; start another optimisation")
        enqueue_suggestion(study, algorithm, values)
