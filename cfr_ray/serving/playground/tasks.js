// What each task has taken over from the teacher. A task's name is only ever set as text.

import * as api from "./api.js";
import {lineChart} from "./chart.js";
import {create} from "./turn.js";

const POLL_MS = 5000;
const WINDOW = 200; // Each point of a chart is over at least this many requests or audits, if there are so many.

const percent = new Intl.NumberFormat("en", {style: "percent", maximumFractionDigits: 1}).format;
const rounded = new Intl.NumberFormat("en", {notation: "compact"}).format;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const sum = (periods, part) => periods.reduce((total, period) => total + part(period), 0);

const requests = counts => counts.here + counts.teacher + counts.audit + counts.unsure;
const audits = counts => counts.agreed + counts.disagreed;
const saved = counts => counts.saved_prompt_tokens + counts.saved_completion_tokens;
const spent = counts => counts.spent_prompt_tokens + counts.spent_completion_tokens;

export class Tasks {
  #lookups = 0; // Counted, so that a slow reply does not replace a later one.
  #shown = null;
  #release = null;
  #timer;

  /** `key` gives the API key. `onRelease` is called when another release is served. */
  constructor(element, key, onRelease) {
    Object.assign(this, {element, key, onRelease});
  }

  /** Read the figures, and go on reading them while this key may. It never throws. */
  async refresh() {
    const lookup = ++this.#lookups;
    clearTimeout(this.#timer);
    try {
      const [listing, health] = await Promise.all([api.tasks(this.key()), api.health()]);
      if (lookup !== this.#lookups) return;
      this.#show(listing, health);
    } catch (error) {
      if (lookup !== this.#lookups) return;
      if (error instanceof api.KeyError || [403, 404].includes(error.status)) return this.hide();
      this.#showProblems([`These figures are not up to date. ${error.message}`]);
    }
    this.#refreshLater();
  }

  hide() {
    this.#lookups++;
    clearTimeout(this.#timer);
    this.element.hidden = true;
    this.element.querySelector(".cards").replaceChildren();
    this.#shown = null;
  }

  /** A tab that nobody sees would only use up its key's rate limit. */
  #refreshLater() {
    this.#timer = setTimeout(() => document.hidden ? this.#refreshLater() : this.refresh(), POLL_MS);
  }

  #show(listing, {problems, release}) {
    this.element.hidden = false;
    this.#showProblems(problems);
    const text = JSON.stringify(listing);
    if (text !== this.#shown) {
      const cards = listing.data.map(task => card(task, listing.promised_agreement));
      const none = create("p", {className: "quiet"}, "No request has come yet.");
      this.element.querySelector(".cards").replaceChildren(...cards.length ? cards : [none]);
    }
    const before = this.#release;
    [this.#shown, this.#release] = [text, release];
    if (before && before !== release) this.onRelease();
  }

  #showProblems(problems) {
    this.element.querySelector(".warnings").replaceChildren(...problems.map(text => create("li", {}, text)));
  }
}

function card(task, promised) {
  const {here, teacher, audit, unsure} = task.total;
  const parts = [
    `${here.toLocaleString("en")} answered here`,
    `${teacher.toLocaleString("en")} handed over`,
    `${audit.toLocaleString("en")} audited`,
    ...unsure ? [`${unsure.toLocaleString("en")} kept here outside the promise`] : [],
  ];
  return create(
    "section",
    {className: "task"},
    create("h3", {}, task.id),
    create("p", {className: "quiet"}, `${counted(requests(task.total), "request")}: ${parts.join(", ")}.`),
    create("div", {className: "tiles"}, shareTile(task), agreementTile(task, promised), savedTile(task)),
  );
}

function shareTile(task) {
  const points = pointsOf(task, periods => {
    const latest = lastOf(periods, requests);
    return sum(latest, requests) ? sum(latest, each => each.here) / sum(latest, requests) : null;
  });
  const note = `of the last ${counted(task.latest_requests, "request")}`;
  return tile("share", "Answered here", percent(task.share_here), note, points, {low: 0, high: 1, format: percent});
}

function agreementTile(task, promised) {
  const promise = `${percent(promised)} is promised`;
  if (task.agreement === null) return tile("agreement", "Agreement", "–", `no audit yet; ${promise}`);
  const points = pointsOf(task, periods => {
    const latest = lastOf(periods, audits);
    const agreed = sum(latest, each => each.agreed_weight);
    return sum(latest, audits) ? agreed / (agreed + sum(latest, each => each.disagreed_weight)) : null;
  });
  const lowest = Math.min(promised, ...points.map(({value}) => value ?? 1));
  const axis = {low: Math.max(0, Math.floor(10 * lowest - 0.5) / 10), high: 1, format: percent, rule: promised};
  const note = `in the last ${counted(task.latest_audits, "audit")}; ${promise}`;
  return tile("agreement", "Agreement", percent(task.agreement), note, points, axis);
}

function savedTile(task) {
  const title = "Teacher's tokens saved";
  if (!task.has_token_counts) return tile("saved", title, "–", "the teacher has reported no token counts");
  const total = saved(task.total);
  const earlier = total - sum(task.periods, saved);
  const points = pointsOf(task, periods => Math.max(0, earlier + sum(periods, saved)));
  const note = `an estimate; ${rounded(spent(task.total))} were spent`;
  return tile("saved", title, rounded(total), note, points, {low: 0, high: total || 1, format: rounded});
}

function tile(className, title, figure, note, points, axis) {
  return create(
    "div",
    {className},
    create("h4", {}, title),
    create("strong", {}, figure),
    create("p", {className: "quiet"}, note),
    ...points ? [lineChart(`${title}, over time`, points, axis)] : [],
  );
}

/** Return a point for each period. `valueOf` gets the periods up to and including that one. */
function pointsOf({periods, period_seconds: seconds}, valueOf) {
  const isToday = new Date(1000 * periods[0].began).toDateString() === new Date().toDateString();
  const day = isToday ? {} : {month: "short", day: "numeric"};
  const clock = {hour: "2-digit", minute: "2-digit", ...seconds < 60 && isToday && {second: "2-digit"}};
  const {format} = new Intl.DateTimeFormat(undefined, {...day, ...clock, hourCycle: "h23"});
  return periods.map(({began}, at) => ({when: format(1000 * began), value: valueOf(periods.slice(0, at + 1))}));
}

/** Return the fewest of the last periods in which `count` reaches WINDOW. */
function lastOf(periods, count) {
  let [from, total] = [periods.length, 0];
  while (from > 0 && total < WINDOW) total += count(periods[--from]);
  return periods.slice(from);
}
