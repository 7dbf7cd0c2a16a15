"""The inbox as a person reads it."""

from cfr_ray.cli.display import say, show, table
from cfr_ray.results import Inbox

_MOST_DOUBTFUL, _MOST_GROUPS, _LONGEST_TEXT = 10, 5, 100


@show.register
def _inbox(result: Inbox) -> None:
    say(f"{result.requests:,} requests, judged by release {result.release}.")
    if result.by_teacher:
        say(f"The teacher answered {result.by_teacher:,}. Those answers are model-labelled.")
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
    for step in result.next_steps:
        say(f"\nTo {step.purpose}:\n  {step.command}")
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
        say(f"Up to {drift.expected:g}% unusual is normal, and more with unrelated traffic.")
    if result.learned:
        say(f"Corrections and labels that are already learned: {result.learned:,}.")
    if result.confirmed:
        say(f"Replies that were marked right: {result.confirmed:,}.")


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
    say(f"\nRequests without a domain: {result.turned_away:,}. Groups: {len(result.groups)}.")
    for at, group in enumerate(result.groups):
        within = f" to {group.domain}" if group.domain else ""
        counts = f"{group.size:,} requests{within}, of which {group.labelled:,} are labelled"
        say(f"  {group.topic} ({group.name}): {counts}")
        for example in group.examples if at < _MOST_GROUPS else ():
            say(f"    {_line(example)}")
    if result.ungrouped:
        say(f"  In no group: {result.ungrouped:,}. Labelled, with no domain: {result.labelled:,}")


def _line(text: str) -> str:
    line = " ".join(text.split())
    # An image's name alone takes most of the room.
    most = _LONGEST_TEXT * (1 + line.startswith("[images/"))
    return line if len(line) <= most else f"{line[: most - 1]}…"
