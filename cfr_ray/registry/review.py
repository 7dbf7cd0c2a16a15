"""Whether a release may become champion, and what a reviewer reads about it."""

from dataclasses import dataclass

from cfr_ray.evaluation.record import Score
from cfr_ray.registry.manifest import Manifest, Release

WAITING = "Waiting"


@dataclass(frozen=True)
class Verdict:
    promoted: bool
    reason: str


def review(manifest: Manifest, champion: Release | None) -> Verdict:
    settings = manifest.settings.review
    if settings.mode == "manual":
        return Verdict(False, "review.mode is manual")
    if champion is None:
        return Verdict(True, "there was no champion yet")
    faults = []
    for name, before, after in _pairs(manifest, champion):
        if before is None or before.accuracy is None or after is None:
            continue
        if after.accuracy is None:
            faults.append(f"{name} can no longer be scored, since its test set is out of reach")
        elif before.accuracy - after.accuracy > settings.margin + 1e-9:
            faults.append(
                f"{name} fell from {before.accuracy:.1f} to {after.accuracy:.1f}, more than "
                f"review.margin ({settings.margin:g} points)"
            )
    passed = f"no earlier domain fell by more than {settings.margin:g} points"
    return Verdict(not faults, "; ".join(faults) or passed)


def describe(
    manifest: Manifest, champion: Release | None, verdict: Verdict
) -> tuple[str, dict[str, str]]:
    """Return a model version's description, in Markdown, and its tags."""
    outcome = "Passed" if verdict.promoted else WAITING
    tags = {"change": manifest.change, "review": f"{outcome}: {verdict.reason}"[:4000]}
    against = f" against release {champion.number}" if champion else ""
    lines = [
        f"**{manifest.change}**",
        f"\n{outcome}{against}: {verdict.reason}.\n",
        "| Domain | Accuracy | Routing | Rows taken by |",
        "|---|---|---|---|",
    ]
    for name, before, after in _pairs(manifest, champion):
        if after is None:
            continue
        accuracy = _change(before.accuracy if before else None, after.accuracy)
        routing = _change(before.routing if before else None, after.routing)
        taken = ", ".join(f"{other} ({n})" for other, n in after.traffic.items() if other != name)
        lines.append(f"| {name} | {accuracy} | {routing} | {taken} |")
        tags |= {f"accuracy.{name}": accuracy, f"routing.{name}": routing}
        tags |= {f"taken_by.{name}": taken[:4000]} if taken else {}
    description = "\n".join(lines)
    if len(description) > 4900:  # MLflow's column holds 5,000 characters.
        description = description[:4900].rpartition("\n")[0] + "\n\nThe tags hold the rest."
    return description, tags


def _pairs(
    manifest: Manifest, champion: Release | None
) -> list[tuple[str, Score | None, Score | None]]:
    before = {d.name: d.score for d in champion.manifest.domains} if champion else {}
    return [(domain.name, before.get(domain.name), domain.score) for domain in manifest.domains]


def _change(before: float | None, after: float | None) -> str:
    now = "not scored" if after is None else f"{after:.1f}"
    return now if before is None else f"{before:.1f} → {now}"
