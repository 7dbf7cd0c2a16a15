"""The SQLite store inside a home: creating it, migrating it, and following it when it moves."""

import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from functools import cache
from pathlib import Path
from urllib.parse import quote

import sqlalchemy
from alembic.script import ScriptDirectory
from mlflow.store.db import utils as mlflow_schema

from cfr_ray.errors import StorageError
from cfr_ray.registry.full_disk import full_disk
from cfr_ray.registry.home import Home

EXPERIMENT_PREFIX = "cfr-ray/"


def open_store(home: Home, agent: str) -> str:
    """Return the tracking URI of a store that is whole, current and points at this folder."""
    try:
        if not _ready(home):
            with home.lock("database"):
                if not _ready(home):
                    _prepare(home)
    except (sqlite3.DatabaseError, sqlalchemy.exc.DatabaseError) as error:
        reason = getattr(error, "orig", error)  # Without the statement that SQLAlchemy quotes.
        failure = StorageError(f"Cannot open {home.database}: {reason}.")
        raise full_disk(error, home, agent) or failure from None
    return _uri(home.database)


def artifact_root(home: Home, agent: str) -> Path:
    return home.folder / "artifacts" / agent


def compact(home: Home) -> None:
    """Deleted rows stay readable in the file until it is rebuilt."""
    _query(home.database, "VACUUM")


def delete_spare_datasets(home: Home) -> None:
    """Delete the datasets that no run uses. MLflow leaves them when it deletes a run."""
    orphans = (
        "SELECT input_uuid FROM inputs WHERE source_type = 'DATASET' AND destination_type = 'RUN' "
        "AND destination_id NOT IN (SELECT run_uuid FROM runs)"
    )
    with closing(sqlite3.connect(home.database, timeout=60)) as database, database:
        database.execute(f"DELETE FROM input_tags WHERE input_uuid IN ({orphans})")
        database.execute(f"DELETE FROM inputs WHERE input_uuid IN ({orphans})")
        database.execute(
            "DELETE FROM datasets WHERE dataset_uuid NOT IN (SELECT source_id FROM inputs)"
        )


def delete_version_tags(home: Home, agent: str, tags: Iterable[tuple[str, str]]) -> None:
    """Delete tags, each given by its version and key, in one transaction."""
    with closing(sqlite3.connect(home.database, timeout=60)) as database, database:
        doomed = {(int(version), key) for version, key in tags}
        rows = database.execute(
            "SELECT rowid, version, key FROM model_version_tags WHERE name = ?", (agent,)
        ).fetchall()
        database.executemany(
            "DELETE FROM model_version_tags WHERE rowid = ?",
            [(row,) for row, version, key in rows if (version, key) in doomed],
        )


def _ready(home: Home) -> bool:
    return (
        home.database.exists()
        and _revision(home.database) == _latest_revision()
        and not _moved(home)
    )


def _prepare(home: Home) -> None:
    if not home.database.exists():
        _replace(home.database, None)
    elif (revision := _revision(home.database)) != _latest_revision():
        scripts = ScriptDirectory.from_config(mlflow_schema._get_alembic_config("sqlite://"))
        if revision not in {script.revision for script in scripts.walk_revisions()}:
            raise StorageError(f"{home.database} is from a newer MLflow. Upgrade mlflow.")
        backup = home.database.with_name(f"mlflow.db.backup-{revision}")
        _copy(home.database, backup)
        _replace(home.database, backup)
    # MLflow keeps absolute artifact locations, which only its own pages follow.
    with closing(sqlite3.connect(home.database, timeout=60)) as database, database:
        for experiment, root in _moved(home):
            for statement in (
                "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
                "UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts' "
                "WHERE experiment_id = ?",
            ):
                database.execute(statement, (root, experiment))


def _replace(database: Path, source: Path | None) -> None:
    """Build beside the database and swap, since a half-made schema would never open again."""
    draft = database.with_name("mlflow.db.draft")
    draft.unlink(missing_ok=True)
    if source:
        _copy(source, draft)
    engine = sqlalchemy.create_engine(_uri(draft))
    sqlalchemy.event.listen(engine, "connect", lambda db, _: db.execute("PRAGMA synchronous=OFF"))
    (mlflow_schema._upgrade_db if source else mlflow_schema._initialize_tables)(engine)
    engine.dispose()
    with open(draft, "rb") as file:
        os.fsync(file.fileno())
    draft.replace(database)


def _moved(home: Home) -> list[tuple[int, str]]:
    rows = _query(home.database, "SELECT experiment_id, name, artifact_location FROM experiments")
    return [
        (int(experiment), root)
        for experiment, name, location in rows
        if name.startswith(EXPERIMENT_PREFIX)
        and (root := artifact_root(home, name.removeprefix(EXPERIMENT_PREFIX)).as_uri()) != location
    ]


@cache
def _latest_revision() -> str:
    """MLflow runs the file of every migration to find it."""
    return str(mlflow_schema._get_latest_schema_revision())


def _revision(database: Path) -> str:
    return _query(database, "SELECT version_num FROM alembic_version")[0][0]


def _query(database: Path, statement: str) -> list[tuple[str, ...]]:
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        return connection.execute(statement).fetchall()


def _copy(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def _uri(database: Path) -> str:
    # Only what would end or garble the path is quoted: MLflow also reads the URI as a path.
    return "sqlite:///" + "".join(quote(c) if c in "%?" else c for c in str(database))
