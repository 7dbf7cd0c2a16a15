// The inbox's tables.

import {create} from "./turn.js";

const percent = value => value === null ? "–" : `${Math.round(value)}%`;

export function showFigures(inbox) {
  const domains = Object.entries(inbox.drift);
  fill("drift", ["Domain", "Corrections", "Requests", "Unusual", "Turned away"], domains.map(([name, drift]) => ({
    className: drift.drifted ? "drifted" : "",
    cells: [
      drift.drifted ? `${name} (drifted)` : name,
      inbox.corrections[name] ?? 0,
      drift.requests,
      percent(drift.far),
      percent(drift.turned_away),
    ],
  })));
  document.getElementById("expected").textContent =
    domains.length ? `Up to ${domains[0][1].expected}% unusual is normal, and more with unrelated traffic.` : "No domain has been learned yet.";
  const header = ["Release", "Requests", "Turned away", "Confidence", "Good", "Bad", "Corrected"];
  fill("releases", header, inbox.releases.map(use => ({
    className: "",
    cells: [
      use.release,
      use.requests,
      percent(100 * use.turned_away / use.requests),
      percent(use.confidence && 100 * use.confidence),
      use.feedback.good,
      use.feedback.bad,
      use.feedback.corrected,
    ],
  })));
  document.getElementById("warnings").replaceChildren(...inbox.warnings.map(text => create("li", {}, text)));
}

function fill(id, header, rows) {
  document.getElementById(id).hidden = !rows.length;
  document.getElementById(id).replaceChildren(
    create("tr", {}, ...header.map(text => create("th", {}, text))),
    ...rows.map(({className, cells}) => create("tr", {className}, ...cells.map(cell => create("td", {}, `${cell}`)))),
  );
}
