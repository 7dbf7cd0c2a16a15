"""The inbox as a person reads it."""

from shlex import quote

from cfr_ray.cli.display import say, show, table
from cfr_ray.results import Inbox

_MOST_DOUBTFUL, _MOST_GROUPS, _LONGEST_TEXT = 10, 5, 100


@show.register
def _inbox(result: Inbox) -> None:
    say(f"{result.requests:,} requests, judged by release {result.release}.")
    if result.releases:
        header = ["Release", "Requests", "Turned away, %", "Confidence, %", "Good", "Bad"]
        table(
            [*header, "Corrected"],
            (
                [
                    use.release,
                    f"{use.requests:,}",
                    100 * use.turned_away / use.requests,
                    use.confidence and 100 * use.confidence,
                    *use.feedback.values(),
                ]
                for use in result.releases
            ),
        )
    _domains(result)
    _doubtful(result)
    _groups(result)
    _next_steps(result)
    for warning in result.warnings:
        say(f"Warning: {warning}")


def _domains(result: Inbox) -> None:
    rows: list[list[object]] = [
        [
            name,
            result.corrections.get(name, 0),
            f"{d.requests:,}",
            d.far,
            d.turned_away,
            "yes" if d.drifted else "no",
        ]
        for name, d in result.drift.items()
    ]
    rows += [[name, n] for name, n in result.corrections.items() if name not in result.drift]
    table(["Domain", "Corrections", "Requests", "Unusual, %", "Turned away, %", "Drifted"], rows)
    for drift in list(result.drift.values())[:1]:
        say(f"Unusual requests are unlike their domain. Up to {drift.expected:g}% is normal.")
    if result.learned:
        say(f"Corrections and labels that are already learned: {result.learned:,}.")


def _doubtful(result: Inbox) -> None:
    shown = result.doubtful[:_MOST_DOUBTFUL]
    part = f" Here are the first {len(shown)}." if len(shown) < result.doubtful_count else ""
    say(f"\nDoubtful answers: {result.doubtful_count:,}.{part}")
    for each in shown:
        sure = "" if each.confidence is None else f", {each.confidence:.0%}"
        say(f"  {_line(each.question)}")
        answer = f"{each.expert or 'no expert'}: {_line(each.answer)}"
        say(f"    {answer} ({each.reason}{sure}) {each.id}")


def _groups(result: Inbox) -> None:
    say(f"\nRequests without a domain: {result.turned_away:,}, with {len(result.groups)} groups.")
    for group in result.groups[:_MOST_GROUPS]:
        say(f"  {group.name}: {group.size:,} requests, of which {group.labelled:,} are labelled")
        for example in group.examples:
            say(f"    {_line(example)}")
    for group in result.groups[_MOST_GROUPS:]:
        say(f"  {group.name}: {group.size:,} requests, such as: {_line(group.examples[0])}")
    if result.labelled:
        say(f"  Labelled, and in no group: {result.labelled:,}")


def _next_steps(result: Inbox) -> None:
    steps = [
        f"  cfr learn {quote(f'{name}={file}')}{' --extend' * (name in result.drift)}"
        for name, file in result.files.items()
    ]
    if steps:
        say("\n".join(["\nTo learn the corrections:", *steps]))
    if file := next((group.sheet or group.file for group in result.groups if group.file), None):
        say("\nTo learn a group, fill in the answers in its .xlsx or its .jsonl, and name it:")
        say(f"  cfr learn {quote(f'NAME={file}')}")
    if result.labelled_file:
        say(f"\nThe labelled requests that are in no group are in {result.labelled_file}.")
    if not (steps or file or result.labelled_file) and (result.corrections or result.groups):
        say("\nTo write these as files for `cfr learn`, pass --out FOLDER.")


def _line(text: str) -> str:
    line = " ".join(text.split())
    # An image's name alone takes most of the room.
    most = _LONGEST_TEXT * (1 + line.startswith("[images/"))
    return line if len(line) <= most else f"{line[: most - 1]}…"
