// A reviewer's work: what they have typed, what is being saved, and what can be undone.
// It lasts for the tab's life, so a reload loses nothing.

import * as api from "./api.js";
import {keep, recall} from "./tab.js";

const MOST_UNDOS = 200;
const LONGEST_TITLE = 80;
const INTERRUPTED = "The page was reloaded before the server confirmed it.";

export const keyOf = ({id, index}) => `${id}#${index}`;

export class Work {
  /** How many saves the server has confirmed. */
  confirmed = 0;
  #drafts; // By request: {answer, domain}, as typed.
  #unsaved; // By request: {id, index, title, feedback}, with an `error` once it has failed.
  #history; // Each is {id, index, title, list, before, draft}.
  #saved = new Map(); // By request: {feedback, number}, until the lists are read again.
  #queue = Promise.resolve(); // Saves are sent in order.
  #isStored = true;

  /** `key` gives the API key. `onChange` is called when a save has been confirmed or has failed. */
  constructor(key, onChange) {
    this.key = key;
    this.onChange = onChange;
    const {drafts = [], unsaved = [], history = []} = recall("inbox work") ?? {};
    this.#drafts = new Map(drafts);
    this.#unsaved = new Map(unsaved.map(save => [keyOf(save), {error: INTERRUPTED, ...save}]));
    this.#history = history;
  }

  get failures() {
    return [...this.#unsaved.values()].filter(save => save.error);
  }

  get lastAction() {
    return this.#history.at(-1);
  }

  /** Whether leaving the page could lose something. */
  get isAtRisk() {
    return this.#unsaved.size > 0 || (!this.#isStored && this.#drafts.size > 0);
  }

  /** Return a request's feedback with this tab's changes, or null. */
  feedbackOn(item) {
    return (this.#unsaved.get(keyOf(item)) ?? this.#saved.get(keyOf(item)) ?? item).feedback;
  }

  /** Return "saving", "failed", or null if the server has the request's feedback. */
  stateOf(item) {
    const save = this.#unsaved.get(keyOf(item));
    return !save ? null : save.error ? "failed" : "saving";
  }

  draftOf(item) {
    return this.#drafts.get(keyOf(item));
  }

  setDraft(item, draft) {
    if (draft) this.#drafts.set(keyOf(item), draft);
    else this.#drafts.delete(keyOf(item));
    this.#store();
  }

  /** Replace a request's feedback. Null removes it. */
  save(item, feedback, list) {
    const question = item.turns.findLast(turn => turn.role === "user")?.parts.filter(Boolean).join(" ");
    const request = {id: item.id, index: item.index, title: question?.slice(0, LONGEST_TITLE) || "An image"};
    const action = {...request, list, before: this.feedbackOn(item), draft: this.draftOf(item)};
    this.#history = [...this.#history, action].slice(-MOST_UNDOS);
    this.#drafts.delete(keyOf(item));
    this.#send({...request, feedback});
  }

  /** Take back the last action, give back what had been typed for it, and return it. */
  undo() {
    const action = this.#history.pop();
    const {id, index, title, before, draft} = action;
    if (draft) this.#drafts.set(keyOf(action), draft);
    this.#send({id, index, title, feedback: before});
    return action;
  }

  resend() {
    for (const {error, ...save} of this.failures) this.#send(save);
  }

  /** Give up a save that failed. Undoing this sends it again. */
  discard(failure) {
    const {id, index, title, feedback} = failure;
    this.#history.push({id, index, title, before: feedback});
    this.#unsaved.delete(keyOf(failure));
    this.#store();
  }

  /** Resolve when every save so far has been confirmed or has failed. */
  sent() {
    return this.#queue;
  }

  /** Forget the first `confirmed` saves, since lists that were read after them include them. */
  forgetSaved(confirmed) {
    for (const [key, {number}] of this.#saved) if (number <= confirmed) this.#saved.delete(key);
  }

  #send(save) {
    const {id, index, feedback} = save;
    this.#unsaved.set(keyOf(save), save);
    this.#store();
    this.#queue = this.#queue.then(async () => {
      try {
        await api.feedback({id, index, ...feedback, replace: true}, this.key());
        this.#saved.set(keyOf(save), {feedback, number: ++this.confirmed});
        if (this.#unsaved.get(keyOf(save)) === save) this.#unsaved.delete(keyOf(save));
      } catch (error) {
        save.error = error.message;
      }
      this.#store();
      queueMicrotask(this.onChange);
    });
  }

  #store() {
    const work = {drafts: [...this.#drafts], unsaved: [...this.#unsaved.values()], history: this.#history};
    this.#isStored = keep("inbox work", work);
  }
}
