"""Results as a person reads them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import singledispatch

from rich import box
from rich.console import Console
from rich.table import Table

from cfr_ray.config.command_line import cfr_command
from cfr_ray.data.fields.usage import describe
from cfr_ray.evaluation.tables import comparison_table, orders_table
from cfr_ray.results import (
    Answer,
    Check,
    Collected,
    Comparison,
    ConfidenceLimit,
    Demo,
    Done,
    Evaluation,
    Exported,
    Forgotten,
    Merged,
    MergeSuggestions,
    Predictions,
    Purge,
    Released,
    Releases,
    Report,
    Result,
    Status,
    Upgraded,
)
from cfr_ray.runtime.progress import printable
from cfr_ray.workflows.label.result import Labelled

_VIA = {"head": "head", "lora": "LoRA"}
_LASTING = "These settings are lasting, so later commands use them too:"


def say(text: str) -> None:
    print(printable(text))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are text, and the others figures."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        grid.add_column(title, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(_cell, row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal or left == 1:  # A folded figure is harder to read than a long line.
        console.width = 1000
    console.print(grid)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.1f}"
    return "-" if value is None else printable(str(value))


def _list_settings(title: str, values: Mapping[str, object]) -> None:
    if values:
        say(title)
    for key, value in values.items():
        say(f"  {key}: {json.dumps(value, ensure_ascii=False)}")


@singledispatch
def show(result: Result) -> None:
    raise NotImplementedError(type(result))


@show.register
def _done(result: Done) -> None:
    say(result.message)


@show.register
def _answer(result: Answer) -> None:
    say(result.answer or "")
    ranked = sorted(result.scores.items(), key=lambda item: -item[1])[:5]
    scores = ", ".join(f"{name} {score:.2f}" for name, score in ranked)
    nobody = "none (refused)" if result.via == "fallback" else "none (the plain backbone)"
    expert = f"{result.expert}, by its {_VIA[result.via]}" if result.expert else nobody
    sure = "" if result.confidence is None else f" Confidence: {result.confidence:.0%}."
    say(f"\nExpert: {expert}.{sure} Scores: {scores}. Familiarity: {result.familiarity:.2f}.")
    if fields := {path: f.confidence for path, f in result.fields.items() if f.confidence}:
        table(["Field", "Confidence"], ([path, f"{chance:.0%}"] for path, chance in fields.items()))
    if likely := [each for each in result.alternatives if (each.probability or 0) >= 0.01][1:]:
        say(f"Alternatives: {', '.join(f'{e.label} {e.probability:.0%}' for e in likely)}.")
    for warning in result.warnings:
        say(f"Warning: {warning}")


@show.register
def _predictions(result: Predictions) -> None:
    experts = ", ".join(f"{name} {rows:,}" for name, rows in result.experts.items())
    say(f"Wrote {result.rows:,} rows to {result.out} (release {result.release}: {experts}).")
    if result.accuracy is not None:
        say(f"Of the rows that came with answers, {result.accuracy:.1f}% are right.")


@show.register
def _labelled(result: Labelled) -> None:
    say(f"Wrote {result.rows:,} rows to {result.out}.")
    say(f"{result.model_labelled:,} of them are model-labelled, by {result.model}.")
    say(
        f"This run paid for {result.asked:,} answers, with {result.prompt_tokens:,} tokens in and "
        f"{result.completion_tokens:,} out."
    )
    for problem in result.problems:
        say(f"Problem: {problem}")
    if result.left:
        say(f"{result.left:,} rows have no answer yet. The same command asks for just those.")
    else:
        say(f"To learn them: {cfr_command('learn', f'NAME={result.out}')}")


@show.register
def _status(result: Status) -> None:
    say(f"Agent {result.agent}, release {result.release}: {result.method} on {result.backbone}")
    if result.domains:
        table(
            ["Domain", "Rows", "Answers by", "Expert"],
            ([d.name, f"{d.rows:,}", _VIA[d.via], d.expert_sha256[:12]] for d in result.domains),
        )
    else:
        _no_domain(result.release)
    say(
        f"Champion: {result.champion or 'none'}. Challenger: {result.challenger or 'none'}. "
        f"Router: {result.router_sha256[:12]}."
    )
    for domain in (each for each in result.domains if each.merged):
        say(f"{domain.name} is merged from {', '.join(domain.merged)}.")
    for domain in (each for each in result.domains if each.model_labelled):
        share = f"{domain.model_labelled:,} of its {domain.rows:,} rows"
        say(f"{domain.name}: {share} are model-labelled.")
    _list_settings("Its settings, where they differ from the built-in ones:", result.settings)
    for problem in result.problems:
        say(f"Problem: {problem}")


def _no_domain(release: int) -> None:
    say(f"Release {release} knows no domain. To teach it one: {cfr_command('learn', 'DATA')}")


@show.register
def _evaluation(result: Evaluation) -> None:
    if not result.domains:
        _no_domain(result.release)
        return
    rows: list[list[object]] = [
        [f"Release {stage}", *row] for stage, row in zip(result.stages, result.matrix, strict=True)
    ]
    if result.strict:
        rows.append(["By exact match", *map(result.strict.get, result.domains)])
    if result.wholly_right:
        rows.append(["Wholly right", *map(result.wholly_right.get, result.domains)])
    if result.out_of_scope_recall:
        rows.append(["In scope", *map(result.in_scope_accuracy.get, result.domains)])
        rows.append(["Out of scope refused", *map(result.out_of_scope_recall.get, result.domains)])
    rows.append(["Routed right", *result.routing.values()])
    if any(result.turned_away.values()):
        rows.append(["Turned away", *map(result.turned_away.get, result.domains)])
    table(["Accuracy, %", *result.domains], rows)
    say("   ".join(f"{name} {_cell(value)}" for name, value in result.metrics.items()))
    for name, fields in result.fields.items():
        table([f"Field of {name}", "Right, %"], fields.items())
    _limits({name: limits for name, limits in result.limits.items() if limits})
    for name, count in result.model_labelled.items():
        say(f"{name}: {count:,} test rows are model-labelled, so they measure only agreement.")
    for name, count in result.unanswered.items():
        if count:
            say(
                f"{name}: {count:,} test rows count as wrong. They now go to an expert that has "
                "not answered them, and their file was not read again."
            )
    for name, count in result.cut.items():
        say(
            f"{name}: {count:,} test answers were cut at their token limit. Raise "
            "generate.max_tokens or, for long rows, backbone.max_tokens."
        )
    if result.rows:
        say(f"Wrote each test row to {result.rows}.")
    if orders := result.orders:
        table(*orders_table(orders))
        say(f"Test rows whose final expert depends on the order: {orders.rows_routed_differently}.")
        if orders.unanswered:
            say(f"Up to {orders.unanswered:,} rows a stage count as wrong: their file has gone.")


def _limits(by_domain: Mapping[str, Sequence[ConfidenceLimit]]) -> None:
    cells: dict[float, dict[str, str]] = {}
    for name, limits in by_domain.items():
        for each in limits:
            figures = f"{each.answered:.0f} / {each.accuracy:.1f}"
            cells.setdefault(each.min_confidence, {})[name] = figures
    if cells:
        say("\nFor each router.min_confidence: the percent answered / the percent of those right")
        rows = ([f"{limit:g}", *map(own.get, by_domain)] for limit, own in sorted(cells.items()))
        table(["Limit", *by_domain], rows)


@show.register
def _comparison(result: Comparison) -> None:
    header, rows = comparison_table(result)
    cut = len(result.domains) + 1  # In two, so that it fits a terminal.
    table(header[:cut], [row[:cut] for row in rows])
    table([header[0], *header[cut:]], [[row[0], *row[cut:]] for row in rows])
    say("Percent; ± is half of a 95% interval over test rows.")
    say(f"To plot it: {cfr_command('report', '--out', 'report.html')}")


@show.register
def _report(result: Report) -> None:
    for warning in result.warnings:
        say(f"Warning: {warning}")
    say(f"Wrote release {result.release} to {result.out}.")


@show.register
def _released(result: Released) -> None:
    _evaluation(result.evaluation)
    via = {domain.name: _VIA[domain.via] for domain in result.domains}
    for name, why in result.why.items():
        say(f"{name} answers by its {via[name]}. {why}")
    if result.corrections:
        say(f"{result.corrections.summary}.")
    for name, earlier in result.earlier_corrections.items():
        say(f"Earlier corrections of {name}: {earlier.kept:,} kept, {earlier.lost:,} lost.")
    _list_settings(_LASTING, result.lasting)
    if result.promoted:
        say(f"Release {result.release} is the champion: {result.reason}.")
    else:
        say(f"Release {result.release} waits as challenger: {result.reason}.")
        say(f"To serve it: {cfr_command('promote', result.release)}")
        if result.champion:
            say(f"To discard it: {cfr_command('rollback')}")
            say("Until then, later releases build on it.")


@show.register
def _merged(result: Merged) -> None:
    merged = result.merged
    rows = ([part.name, part.before, part.after] for part in merged.parts)
    table(["Accuracy, %", "On its own", f"In {merged.into}"], rows)
    say(f"Stored: {merged.bytes_after / 1e6:.1f} MB in place of {merged.bytes_before / 1e6:.1f}.")
    _released(result)
    if not (result.promoted or merged.distilled):
        say("To do better, discard it, and merge again with DATA to distil on.")


@show.register
def _suggestions(result: MergeSuggestions) -> None:
    if not (pairs := result.pairs[:10]):
        say(f"Release {result.release} has fewer than two domains.")
        return
    table(["Pair", "Distance"], ([" ".join(p.domains), f"{p.distance:.3g}"] for p in pairs))
    for pair in (each for each in pairs if each.obstacle):
        say(f"{' and '.join(pair.domains)} cannot be merged yet: {pair.obstacle}.")
    say(f"To merge a pair: {cfr_command('merge', 'A', 'B', '--into', 'NAME')}")
    say("Add DATA after NAME to distil on it.")


@show.register
def _upgraded(result: Upgraded) -> None:
    for title, each in (("Old", result.old), ("New", result)):
        say(f"{title}: agent {each.agent}, release {each.release}, on {each.backbone}")
    rows = (
        [
            d.name,
            d.outcome.replace("_", " "),
            d.old_accuracy,
            d.new_accuracy,
            _VIA[d.old_via],
            d.new_via and _VIA[d.new_via],
        ]
        for d in result.upgraded
    )
    table(["Domain", "Outcome", "Old, %", "New, %", "Old by", "New by"], rows, left=2)
    for domain in result.upgraded:
        for note in domain.notes:
            say(f"{domain.name}: {note}")
    _list_settings(_LASTING, result.lasting)
    if not result.promoted:
        say(f"Release {result.release} waits as challenger: {result.reason}.")
        say(f"To promote it: {cfr_command('promote', result.release, agent=result.agent)}")
    say(f"Agent {result.old.agent} is unchanged. To use the new one, pass --agent {result.agent}.")


@show.register
def _check(result: Check) -> None:
    for name, own in (result.domains or {"": result}).items():
        if result.domains:
            say(f"{name}: {own.rows:,} good training rows, {own.test_rows:,} good test rows.")
        if own.samples:
            cut = not any(sample.system for sample in own.samples)
            rows = ([s.system, s.question, s.answer, s.images][cut:] for s in own.samples)
            table(["System", "Question", "Answer", "Images"][cut:], rows, left=3 - cut)
        if own.read_as:
            say(f"Read {describe(own.read_as, own.ignored)}")
    for warning in result.warnings:
        say(f"Warning: {warning}")
    for problem in result.problems:
        say(f"Problem: {problem}")
    verdict = "Fix the problems above." if result.problems else "No problems."
    say(f"{result.rows:,} good training rows, {result.test_rows:,} good test rows. {verdict}")


@show.register
def _demo(result: Demo) -> None:
    for domain in result.demo:
        say(f"\n{domain.name}: {domain.question} (Right answer: {domain.reference})")
        say(f"  before: {domain.answer_before!r}\n  after:  {domain.answer_after!r}")
    table(
        ["Test accuracy, %", "Plain backbone", "Just learned", "After all domains", "By"],
        (
            [d.name, d.accuracy_before, d.accuracy_learned, d.accuracy_now, _VIA[d.via]]
            for d in result.demo
        ),
    )
    if photo := result.unrelated:
        fate = f"goes to {photo.expert}" if photo.expert else "is turned away"
        say(f"A photo of a flower, with the first question, {fate}: {photo.answer!r}\n")
    say("\n  ".join(["Try next:", *result.try_next]))


@show.register
def _forgotten(result: Forgotten) -> None:
    _released(result)
    if result.forgotten_rows is not None:
        say(f"Rows forgotten: {result.forgotten_rows:,}.")
    if result.purge:
        _purged(result.purge)


@show.register
def _purged(result: Purge) -> None:
    _deleted(result.ended, result.not_reached)


@show.register
def _collected(result: Collected) -> None:
    say(f"Artifacts deleted: {result.artifacts_deleted}.")
    _deleted(result.ended, result.not_reached)


def _deleted(ended: list[int], not_reached: list[str]) -> None:
    say(f"Releases ended: {', '.join(map(str, ended)) or 'none'}.")
    if not_reached:
        say("\n  ".join(["Not deleted:", *not_reached]))


@show.register
def _releases(result: Releases) -> None:
    rows = (
        [r.release, f"{r.created:%Y-%m-%d %H:%M}", ", ".join(r.aliases), r.change, r.review]
        if r.ended is None
        else [r.release, f"{r.created:%Y-%m-%d %H:%M}", "", None, f"Ended: {r.ended}"]
        for r in result.releases
    )
    table(["Release", "Made (UTC)", "Aliases", "Change", "Review"], rows, left=5)


@show.register
def _exported(result: Exported) -> None:
    say(f"Wrote release {result.release} to {result.folder}. Use it as --home, or in plain PEFT.")
    if not (vllm := result.vllm):
        return
    if vllm.heads:
        say(f"vLLM runs no heads, so these domains are left to `serve`: {', '.join(vllm.heads)}.")
    for note in vllm.notes:
        say(note)
    if vllm.experts and vllm.command:
        say("\nWith vLLM alone, nothing routes, and a request names its domain as the model:")
        say(f"  {vllm.command}")
    say("\nBehind `serve --upstream URL`, which routes and loads the experts itself:")
    say(f"  {vllm.upstream_command}")
