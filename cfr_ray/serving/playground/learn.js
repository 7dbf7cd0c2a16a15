// Learning from a page: the controls that start a job, and the list of jobs.

import * as api from "./api.js";
import {JobCard} from "./job.js";
import {create} from "./turn.js";

const POLL_MS = 1500;
const RETRY_MS = 5000;
const MOST_POLLS_FOR_RELEASE = 120; // A server that was started on one release never follows.
const DATA_FILE = /\.(jsonl?|ndjson|csv|tsv|xlsx|parquet|arrow|feather|zip)$/i;
const NAME = /^[A-Za-z][\w-]{0,99}$/;

export class Learning {
  /** "on", "off" (the server has no --learn) or "forbidden" (this key may not learn). */
  state = "off";
  #domains = [];
  #cards = new Map();
  #lookups = 0; // Counted, so that a slow reply does not replace a later one.
  #pollsForRelease = 0;
  #releases = null;
  #latest; // The newest lookup.
  #timer;

  /** `key` gives the API key. `onChange` is called when another release is made or served. */
  constructor(element, key, onChange) {
    this.key = key;
    this.onChange = onChange;
    this.notice = create("p", {className: "quiet", role: "status"});
    this.jobs = create("div", {className: "jobs"});
    this.fileForm = this.#fileForm();
    this.element = element;
    element.classList.add("learning");
    element.replaceChildren(this.notice, this.jobs, this.fileForm);
    window.addEventListener("dragover", event => event.preventDefault());
    window.addEventListener("drop", event => this.#dropped(event));
  }

  /** Read the jobs, and go on reading them while one runs. It never throws. */
  refresh() {
    return this.#latest = this.#lookUp(++this.#lookups);
  }

  async #lookUp(lookup) {
    clearTimeout(this.#timer);
    let pause;
    try {
      const [listing, health] = await Promise.all([api.learning(this.key()), api.health()]);
      if (lookup !== this.#lookups) return this.#latest;
      pause = this.#show(listing, health.release) ? POLL_MS : null;
    } catch (error) {
      if (lookup !== this.#lookups) return this.#latest;
      pause = this.#showFailure(error) ? RETRY_MS : null;
    }
    this.fileForm.hidden = this.state !== "on";
    if (pause) this.#timer = setTimeout(() => this.refresh(), pause);
  }

  /** Return a button that learns a domain's corrections, once `saved()` has resolved. */
  correctionsButton(domain, count, saved) {
    const label = `Learn ${count} ${count === 1 ? "correction" : "corrections"} of ${domain}`;
    return this.#form(label, [], async () => {
      await saved();
      await api.learnCorrections(domain, this.key());
    });
  }

  /** Return a form that learns `rows()`, which are {id, index}, under a new name. */
  groupForm(rows, suggestedName, saved) {
    const name = nameField(suggestedName);
    return this.#form("Learn as a new domain", [create("label", {}, "Name", name)], async () => {
      await saved();
      if (!rows().length) throw new Error("Label some of these requests first.");
      await api.learnRequests(checkedName(name), rows(), this.key());
    });
  }

  /** Return whether a drop is meant to teach a domain, and is not a question's image. */
  takes(event) {
    const names = [...event.dataTransfer.files].map(file => file.name);
    const isOnForm = names.length > 0 && this.element.contains(event.target);
    return this.state === "on" && (isOnForm || names.some(name => DATA_FILE.test(name)));
  }

  /** Return whether to look again soon. */
  #show({jobs, domains, champion, challenger}, served) {
    this.state = "on";
    this.notice.textContent = "";
    this.#domains = domains;
    this.#cards = new Map(jobs.map(({id}) => [id, this.#cards.get(id) ?? new JobCard(id, this.key, () => this.refresh())]));
    jobs.forEach((job, at) => this.#cards.get(job.id).show(job, {champion, challenger, served}, at === 0));
    const elements = [...this.#cards.values()].map(card => card.element);
    const isSame = elements.length === this.jobs.children.length && elements.every((each, at) => each === this.jobs.children[at]);
    if (!isSame) this.jobs.replaceChildren(...elements); // Doing it always would lose the focus.

    const [before, now] = [this.#releases, [champion, challenger, served].join()];
    this.#releases = now;
    if (before !== now) this.#pollsForRelease = 0;
    if (before && before !== now) this.onChange();
    const isLoading = served !== champion && this.#pollsForRelease++ < MOST_POLLS_FOR_RELEASE;
    return isLoading || jobs.some(job => job.is_active);
  }

  /** Return whether to try again. A job goes on while the server restarts. */
  #showFailure(error) {
    const isOff = error.code === "learning_is_off";
    const isForbidden = error instanceof api.KeyError || error.status === 403;
    this.notice.textContent = isOff || error instanceof api.KeyError ? "" : error.message;
    if (!isOff && !isForbidden) return true;
    this.state = isOff ? "off" : "forbidden";
    this.#cards.clear();
    this.jobs.replaceChildren();
    return false;
  }

  /** Return a form whose button runs `start`, and then shows the job or the error. */
  #form(label, fields, start, ...more) {
    const button = create("button", {className: "primary"}, label);
    const status = create("p", {role: "alert"});
    const say = (textContent, className) => Object.assign(status, {textContent, className});
    const onsubmit = async event => {
      event.preventDefault();
      if (button.disabled) return;
      button.disabled = true;
      say("Checking the rows…", "quiet");
      try {
        await start();
        say("", "");
        await this.refresh();
        this.jobs.firstChild?.scrollIntoView({block: "nearest"});
      } catch (error) {
        say(error.message, "error");
      } finally {
        button.disabled = false;
      }
    };
    const row = create("div", {className: "row settings"}, ...fields, button);
    return create("form", {className: "learning", onsubmit, oninput: () => say("", "")}, ...more, row, status);
  }

  #fileForm() {
    const [rows, tests] = ["rows", "tests"].map(name => create("input", {type: "file", name}));
    const name = nameField("");
    const extend = create("input", {type: "checkbox", name: "extend"});
    const extending = create("label", {hidden: true}, extend, "Add these rows to the known domain");
    const skip = create("input", {type: "checkbox", name: "skip"});
    const holdOut = create("input", {type: "checkbox", name: "hold_out", defaultChecked: true});
    const holding = create("label", {className: "wraps"}, holdOut, "Hold out a tenth of the rows, to test this and later changes on");
    const showHolding = () => { holding.hidden = !extending.hidden || tests.files.length > 0; };
    let suggested = "";
    name.oninput = () => {
      extending.hidden = !this.#domains.includes(name.value.trim());
      extend.checked = false;
      showHolding();
    };
    tests.onchange = showHolding;
    rows.onchange = () => {
      holdOut.checked = !/\.zip$/i.test(rows.value); // A folder may have test rows of its own.
      if (name.value !== suggested || !rows.files.length) return;
      name.value = suggested = nameFrom(rows.files[0].name);
      name.oninput();
    };
    const start = async () => {
      if (!rows.files.length) throw new Error("Choose a file first.");
      const domain = checkedName(name);
      await this.refresh(); // Someone else may have taken the name meanwhile.
      extending.hidden = !this.#domains.includes(domain);
      showHolding();
      if (!extending.hidden && !extend.checked) {
        throw new Error(`A domain is already named ${domain}. Choose another name, or tick the box to add these rows to it.`);
      }
      const options = {extend: !extending.hidden, skipBadRows: skip.checked, holdOut: holdOut.checked && !holding.hidden};
      await api.learnFile(domain, rows.files[0], tests.files[0], options, this.key());
      form.reset();
      extending.hidden = true;
      showHolding();
      suggested = "";
    };
    const form = this.#form(
      "Learn",
      [create("label", {}, "Name", name), extending, create("label", {}, skip, "Skip bad rows")],
      start,
      create("h2", {}, "Teach a domain from a file"),
      create("p", {className: "quiet"}, "Drop it on this page: CSV, Excel, JSON Lines or Parquet with the columns question and answer, or a zip of a folder with images."),
      create("div", {className: "row settings"}, create("label", {}, "Rows", rows), create("label", {}, "Test rows (optional)", tests)),
      create("div", {className: "row settings"}, holding),
    );
    form.classList.add("from-file");
    form.hidden = true;
    return form;
  }

  #dropped(event) {
    const {files} = event.dataTransfer;
    if (event.defaultPrevented || !files.length) return;
    event.preventDefault(); // Otherwise the browser leaves the page to show the file.
    if (this.state !== "on") return;
    const {rows, tests} = this.fileForm.elements;
    this.fileForm.scrollIntoView({block: "nearest"});
    if (files.length > 1) {
      const textContent = "Drop one file at a time, or a zip of their folder.";
      Object.assign(this.fileForm.querySelector("[role=alert]"), {textContent, className: "error"});
      return;
    }
    const input = tests.parentElement.contains(event.target) ? tests : rows;
    input.files = files;
    for (const kind of ["input", "change"]) input.dispatchEvent(new Event(kind, {bubbles: true}));
    this.fileForm.elements.domain.focus();
  }
}

function nameField(value) {
  return create("input", {name: "domain", value: nameFrom(value ?? ""), autocomplete: "off", autocapitalize: "off", spellcheck: false});
}

/** Return a domain's name that is like a file's name or a topic. */
function nameFrom(text) {
  return text.replace(/(\.\w+)+$/, "").replace(/[^\w-]+/g, "_").replace(/^[^A-Za-z]+|_+$/g, "").slice(0, 40);
}

function checkedName(field) {
  const name = field.value.trim();
  if (NAME.test(name) && !["auto", "base"].includes(name.toLowerCase())) return name;
  field.focus();
  throw new Error("Name the domain with a letter, followed by letters, digits, _ or -. The names auto and base are reserved.");
}
