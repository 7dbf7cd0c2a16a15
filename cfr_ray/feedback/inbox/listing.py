"""The inbox as its page reads it: the summary, and the requests of each list."""

from collections.abc import Sequence
from typing import Any

from cfr_ray.feedback.inbox.cases import Case
from cfr_ray.feedback.inbox.commands import Commands, new_folder_name
from cfr_ray.feedback.inbox.files import UNGROUPED_STEM, corrections_stem, labelled_stem
from cfr_ray.feedback.inbox.sorting import SortedCases

Json = dict[str, Any]
_SHOWN = {
    "via",
    "id",
    "index",
    "turns",
    "images",
    "expert",
    "answer",
    "calls",
    "confidence",
    "release",
}


def listing(found: SortedCases, most: int, commands: Commands | None) -> Json:
    """Return the body of `/v1/inbox`. Each list has up to `most` open and `most` settled cases."""
    lists, experts = found.lists(), found.experts
    groups = found.groups | {"ungrouped": found.ungrouped}
    return found.summary().model_dump(mode="json") | {
        "lists": {name: [*map(_item, _first(cases, most))] for name, cases in lists.items()},
        "totals": {name: len(cases) for name, cases in lists.items()},
        "answers": {name: experts.readout_of(name).labels for name in experts.experts},
        "new_domains": {
            name: {"name": group.learn_as, "rows": [case.key for case in group.labelled]}
            for name, group in groups.items()
            if group.domain is None
        },
        "commands": _commands(found, commands) if commands else None,
    }


def _first(cases: Sequence[Case], most: int) -> list[Case]:
    """Keep the list's order, and leave room for the open cases however many are settled."""
    settled = [case for case in cases if case.answer or case.is_confirmed]
    still_open = [case for case in cases if not (case.answer or case.is_confirmed)]
    kept = {*settled[:most], *still_open[:most]}
    return [case for case in cases if case in kept]


def _item(case: Case) -> Json:
    said = case.feedback and case.feedback.model_dump(
        include={"answer", "expert", "good"}, exclude_none=True
    )
    more = {"served_by": case.served_by, "feedback": said, "reason": case.doubt}
    return case.request.model_dump(mode="json", include=_SHOWN) | more


def _commands(found: SortedCases, commands: Commands) -> dict[str, list[str]]:
    """Return, by list, the lines that write its files and learn them.

    Each list has a folder of its own, so that the lines of several can be pasted in turn.
    """
    folder, lines = new_folder_name(), dict[str, list[str]]()
    if found.corrections:
        out = f"{folder}-corrections"
        lines["corrections"] = [commands.write_files(out)]
        for domain, cases in found.corrections.items():
            file = f"{out}/{corrections_stem(domain)}.jsonl"
            lines["corrections"].append(commands.learn_corrections(domain, file, len(cases)))
    for name, group in (found.groups | {"ungrouped": found.ungrouped}).items():
        if group.labelled:
            out = f"{folder}-{name}"
            stem = UNGROUPED_STEM if group is found.ungrouped else labelled_stem(group.labelled)
            learn = commands.learn(group.learn_as, f"{out}/{stem}.jsonl")
            lines[name] = [commands.write_files(out), learn]
    return lines
