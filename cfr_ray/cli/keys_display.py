"""Keys and erasures as a person reads them."""

from cfr_ray.cli.display import say, show, table
from cfr_ray.config.command_line import cfr_command
from cfr_ray.workflows.key_results import Erased, Key, Keys, LearnedRows, NewKey


@show.register
def _new_key(result: NewKey) -> None:
    _table([result])
    say(f"key: {result.key}\n\nCopy it now. Only its hash is stored, so it is not shown again.")
    _warn(result.warnings)


@show.register
def _keys(result: Keys) -> None:
    if result.keys:
        _table(result.keys)
    elif not result.required:
        say(f"The agent has no keys. To make one, run: {cfr_command('keys', 'add', 'NAME')}")
    _warn(result.warnings)


@show.register
def _erased(result: Erased) -> None:
    say(
        f"Deleted from the log: requests {result.requests:,}, images {result.images:,}, "
        f"feedback {result.feedback:,}."
    )
    for rows in result.learned:
        say(f"\n{_advice(rows)}")
    if any(rows.command for rows in result.learned):
        say("\n--purge waits for no review, and ends the earlier releases that hold these rows.")
    if result.learned:
        say("These files hold what the person asked, so delete them afterwards.")
    elif result.requests:
        say("None of these requests was found among the rows that were learned.")
    if result.requests:
        say("Files that `inbox --out` wrote earlier, and backups of the log, are not reached.")
    _warn(result.warnings)


def _advice(rows: LearnedRows) -> str:
    if rows.command:
        return (
            f"{rows.domain} learned {rows.rows:,} of them. To forget those, run:\n  {rows.command}"
        )
    if rows.domain is None:
        return f"An export cannot tell what was learned. The corrected rows are in {rows.file}."
    command = cfr_command("learn", f"{rows.domain}=DATA", "--replace")
    return (
        f"{rows.domain} may have learned the rows in {rows.file}. Its trained weights cannot "
        f"forget single rows, so remove them from its data, and run:\n  {command}"
    )


def _table(keys: list[Key]) -> None:
    rows = [
        (
            key.name,
            ",".join(key.scopes),
            "all" if key.domains is None else ",".join(key.domains),
            f"{key.created:%Y-%m-%d}",
            key.rate_limit,
        )
        for key in keys
    ]
    table(["Name", "Scopes", "Domains", "Created", "Requests a minute"], rows, left=4)
    if barred := [key.name for key in keys if key.no_teacher]:
        say(f"Never sent to a teacher: the requests of {', '.join(barred)}.")


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}")
