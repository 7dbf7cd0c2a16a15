// One job on the page: its progress, then what its release changed, with promote and roll back.

import * as api from "./api.js";
import {create} from "./turn.js";

const TITLES = {validating_files: "waiting", queued: "waiting", running: "learning", failed: "failed", cancelled: "cancelled"};

export class JobCard {
  #outcomeOf = null; // The aliases under which the outcome was read.
  #isNewest = null;

  /** `key` gives the API key. `onAction` is called after a button was used. */
  constructor(id, key, onAction) {
    Object.assign(this, {id, key, onAction});
    this.title = create("summary");
    this.status = create("p", {className: "status", role: "status"});
    this.bar = create("progress", {ariaLabel: "Progress"});
    this.cancel = this.#button("Cancel", () => api.cancelJob(id, key()));
    this.insist = this.#button("These are no typos: learn them as new answers", () => api.learnCorrections(this.job.domain, key(), true));
    this.warnings = create("ul", {className: "warnings"});
    this.outcome = create("div", {className: "outcome"});
    this.error = create("p", {className: "error", role: "alert"});
    const parts = [this.status, this.bar, this.warnings, this.cancel, this.insist, this.outcome, this.error];
    this.element = create("details", {className: "job", ontoggle: () => this.#readOutcome()}, this.title, ...parts);
  }

  /** `releases` is {champion, challenger, served}. */
  show(job, releases, isNewest) {
    Object.assign(this, {job, releases});
    if (isNewest !== this.#isNewest) this.element.open = isNewest || job.is_active;
    this.#isNewest = isNewest;
    const state = job.release ? `release ${job.release} ${standing(job, releases)}` : TITLES[job.status] ?? "nothing new";
    this.title.textContent = `${job.domain}: ${state}`;
    this.status.textContent = job.message;
    this.status.classList.toggle("error", job.status === "failed");
    this.warnings.replaceChildren(...job.warnings.map(text => create("li", {}, text)));
    this.insist.hidden = !(job.has_near_misses && isNewest);
    this.bar.hidden = this.cancel.hidden = !job.is_active;
    if (job.progress === null) this.bar.removeAttribute("value");
    else this.bar.value = job.progress;
    this.#readOutcome();
  }

  async #readOutcome() {
    const aliases = `${this.releases.champion} ${this.releases.challenger}`;
    if (!this.job.release || !this.element.open || aliases === this.#outcomeOf) return;
    this.#outcomeOf = aliases;
    this.outcome.replaceChildren(create("p", {className: "quiet"}, "Comparing the releases…"));
    try {
      const outcome = await api.outcome(this.id, this.key());
      if (aliases === this.#outcomeOf) this.outcome.replaceChildren(...figures(outcome), ...this.#actions(outcome));
    } catch (error) {
      if (aliases !== this.#outcomeOf) return;
      this.#outcomeOf = null;
      this.outcome.replaceChildren(create("p", {className: "error"}, error.message));
    }
  }

  #actions(outcome) {
    const {release, champion, can_promote, can_roll_back, is_admin, also_waiting} = outcome;
    if (!can_promote && !can_roll_back) return [];
    if (!is_admin) return [note("Promoting and rolling back need an admin's key that reaches every domain.")];
    const button = (label, action) => this.#button(label, () => api.moveRelease(action, outcome, this.key()));
    const buttons = [
      can_promote && button(`Promote release ${release}`, "promote"),
      can_roll_back && button(`Roll back release ${release}`, "rollback"),
    ];
    const shared = also_waiting.length
      ? `It builds on ${also_waiting.join(", then ")}, which release ${champion} lacks. These buttons apply to that too.`
      : "";
    return [note(shared), create("div", {className: "row"}, ...buttons.filter(Boolean))];
  }

  #button(label, act) {
    const onclick = async () => {
      button.disabled = true;
      this.error.textContent = "";
      await act().catch(error => { this.error.textContent = error.message; });
      await this.onAction();
      button.disabled = false;
    };
    const button = create("button", {type: "button", onclick}, label);
    return button;
  }
}

function standing({release, failed_review}, {champion, challenger, served}) {
  if (release === champion) return release === served ? "is live" : `is promoted, and the server still answers from release ${served}`;
  if (release === challenger) return "waits, and is not live";
  if (failed_review) return "failed its review";
  return release > challenger ? "was rolled back" : "(earlier)";
}

function figures({accuracy, corrections, broken, broken_count, compared_rows}) {
  const percent = value => value === null ? "–" : `${value.toFixed(1)}%`;
  const parts = [
    note(corrections ? `${corrections.fixed} of ${corrections.given} corrections are now answered as given.` : ""),
    table("accuracy", ["Domain", "Accuracy before", "After", "Measured on"], accuracy.map(
      each => [each.domain, percent(each.before), percent(each.after), each.measured_on],
    )),
    create("p", {}, aboutBroken(broken_count, broken.length, compared_rows)),
  ];
  if (broken.length) {
    parts.push(table("broken", ["Row", "Expected", "Now", "Expert"], broken.map(row => [
      [row.question, `${row.domain}: ${row.place}`].filter(Boolean).join("\n"),
      row.expected,
      row.answer,
      row.expert ?? "none",
    ])));
  }
  return parts;
}

function aboutBroken(count, shown, compared) {
  if (!compared) return "There are no earlier test rows, so what broke is not measured.";
  const rows = `${compared.toLocaleString("en")} earlier test rows`;
  if (!count) return `None of the ${rows} broke.`;
  return `${count.toLocaleString("en")} of the ${rows} broke${shown < count ? `. The first ${shown}` : ""}:`;
}

function note(text) {
  return create("p", {className: "quiet", textContent: text});
}

function table(className, header, rows) {
  const line = (tag, cells) => create("tr", {}, ...cells.map(text => create(tag, {}, text)));
  return create("table", {className}, line("th", header), ...rows.map(cells => line("td", cells)));
}
