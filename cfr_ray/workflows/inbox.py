"""`cfr inbox`: what in a server's log needs a person, and the files to learn from."""

import math

from cfr_ray.config.command_line import cfr_command
from cfr_ray.data.location import Location
from cfr_ray.errors import InputError
from cfr_ray.feedback.inbox.commands import Commands, new_folder_name
from cfr_ray.feedback.inbox.files import UNGROUPED_STEM, InboxFiles, corrections_stem, labelled_stem
from cfr_ray.feedback.inbox.sorting import CaseGroup, SortedCases, sort_cases
from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.registry.manifest import Release
from cfr_ray.results import Group, Inbox, NextStep


def inbox(
    log: Location, agent: str, release: Release, out: Location | None, days: float | None
) -> Inbox:
    if days is not None and not 0 < days < math.inf:
        raise InputError("--days must be a number above 0.")
    if out and (out.is_file() or any(out.entries())):
        raise InputError(
            f"{out} exists and is not an empty folder. It may hold answers that were filled in, so "
            "give --out another."
        )
    found = sort_cases(LogFolder(log), agent, release, days)
    commands = Commands(log, release, cfr_command)
    if out:
        return _with_files(found, InboxFiles(LogFolder(log), out, agent, release), commands)
    steps = []
    if found.corrections or found.groups or found.ungrouped.labelled:
        options = ["--release", str(release.number), *(["--days", f"{days:g}"] if days else [])]
        command = commands.write_files(new_folder_name(), options)
        steps.append(NextStep(purpose="write these as files to learn from", command=command))
    return found.summary().model_copy(update={"next_steps": steps})


def _with_files(found: SortedCases, writer: InboxFiles, commands: Commands) -> Inbox:
    """Write every file, and return the summary with the commands that learn them."""
    summary, files, steps = found.summary(), dict[str, str](), list[NextStep]()
    for name, cases in found.corrections.items():
        if file := writer.write(corrections_stem(name), cases)[0]:
            files[name] = file
            command = commands.learn_corrections(name, file, len(cases))
            steps.append(NextStep(purpose=f"learn the corrections of {name}", command=command))
    groups = []
    for shown in summary.groups:
        group = found.groups[shown.name]
        groups.append(written := _write_group(shown, group, writer))
        steps += _group_steps(written, group, commands)
    if labelled_file := writer.write(UNGROUPED_STEM, found.ungrouped.labelled)[0]:
        command = commands.learn(found.ungrouped.learn_as, labelled_file)
        steps.append(NextStep(purpose="learn the labels that are in no group", command=command))
    writer.note_in_the_log()
    return summary.model_copy(
        update={
            "files": files,
            "groups": groups,
            "labelled_file": labelled_file,
            "next_steps": steps,
            "warnings": summary.warnings + writer.warnings,
        }
    )


def _write_group(shown: Group, group: CaseGroup, writer: InboxFiles) -> Group:
    file, sheet = writer.write(f"groups/{shown.name}", group.cases, with_sheet=True)
    written = {"file": file, "sheet": sheet}
    if group.labelled:
        written["labelled_file"] = writer.write(labelled_stem(group.labelled), group.labelled)[0]
    return shown.model_copy(update=written)


def _group_steps(written: Group, group: CaseGroup, commands: Commands) -> list[NextStep]:
    title = f"{written.name} ({group.topic})"
    if written.labelled_file:
        command = commands.learn(group.learn_as, written.labelled_file)
        return [NextStep(purpose=f"learn the labels of {title}", command=command)]
    if (file := written.sheet or written.file) and written.labelled < written.size:
        command = commands.learn(group.learn_as, file, "--skip-bad-rows")
        return [NextStep(purpose=f"learn {title}, once you have filled it in", command=command)]
    return []
