"""Gathering a release's figures, and filling the template."""

from datetime import UTC, datetime
from importlib import resources

import jinja2

from cfr_ray.data.location import Location
from cfr_ray.errors import InputError
from cfr_ray.evaluation.tables import comparison_table
from cfr_ray.registry.comparisons import find_comparison
from cfr_ray.registry.history import summary_of
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.store import CHALLENGER, CHAMPION, Registry
from cfr_ray.registry.summaries import evaluation_of, status_of
from cfr_ray.registry.tracking import loss_curve
from cfr_ray.report import plots
from cfr_ray.report.findings import Findings
from cfr_ray.results import Report

_MOST_LISTED = 500


def write_report(registry: Registry, release: Release, out: Location, mistakes: int) -> Report:
    if out.suffix not in (".html", ".htm") or mistakes < 0:
        raise InputError("report: --out is an .html file, and --mistakes is not negative.")
    findings, evaluation = Findings.of(release), evaluation_of(release)
    worst, warnings = findings.worst(release, mistakes)
    curves = {d.name: loss_curve(registry, d.expert) for d in release.manifest.domains}
    comparison = find_comparison(registry)
    template = (resources.files("cfr_ray.report") / "page.html").read_text("utf-8")
    aliases, version = registry.aliases(), registry.version(release.number)
    summary = summary_of(version, aliases)
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        status=status_of(registry.agent, release, aliases),
        summary=summary,
        waits=CHALLENGER in summary.aliases and CHAMPION not in summary.aliases,
        written=datetime.now(UTC),
        evaluation=evaluation,
        findings=findings,
        curves={name: curve for name, curve in curves.items() if curve},
        comparison=comparison,
        table=comparison and comparison_table(comparison),
        worst=worst,
        most_listed=_MOST_LISTED,
        command=registry.command,
        warnings=warnings,
        plots=plots,
    )
    try:
        out.write(page.encode())
    except OSError as error:
        raise InputError(f"--out {out}: cannot be written ({error}).") from None
    return Report(out=str(out), release=release.number, warnings=warnings)
