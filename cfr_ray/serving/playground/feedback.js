// The buttons under an answer, where the server keeps a log.

import * as api from "./api.js";
import {keep, recall} from "./tab.js";
import {create} from "./turn.js";

const NO_DOMAIN = "base";

/** `section` holds the answer, whose `cfr` object is given. `key` gives the API key. */
export function offerFeedback(section, cfr, domains, key) {
  const part = selector => section.querySelector(`.feedback ${selector}`);
  const [form, answer, domain, status] = ["form", "textarea", "select", "[role=status]"].map(part);
  const undo = part(".undo") ?? create("button", {className: "undo", type: "button"}, "Undo");
  const isTeachers = cfr.via === "teacher";
  const served = (isTeachers ? cfr.task : cfr.expert) ?? NO_DOMAIN;
  const id = section.dataset.replyId;
  // `saves` has each state of the feedback, the latest last. `draft` is what the form holds.
  const state = recall(`feedback ${id}`) ?? {saves: [], draft: ""};
  const store = () => keep(`feedback ${id}`, state);
  let queue = Promise.resolve();

  function show() {
    const said = state.saves.at(-1);
    part(".right").ariaPressed = String(said?.good === true);
    part(".wrong").ariaPressed = String(said?.good === false);
    undo.hidden = !said;
    form.hidden = said?.good !== false || isCorrection(said);
    Object.assign(status, {textContent: thanksFor(said), className: "quiet"});
  }

  /** Send what `change` makes of the saves, after those that are on their way. */
  function send(change) {
    queue = queue.then(async () => {
      const saves = change(state.saves);
      // Only an undo replaces, so that a reviewer's answer survives a click on Wrong.
      const replace = saves.length < state.saves.length;
      if (saves.length === state.saves.length) return;
      try {
        await api.feedback({id, ...saves.at(-1), ...replace && {replace}}, key());
      } catch (error) {
        Object.assign(status, {textContent: `Not saved. ${error.message}`, className: "error"});
        return;
      }
      state.saves = saves;
      store();
      show();
    });
  }

  fillDomains(domain, domains, state.saves.findLast(said => said.expert)?.expert ?? served);
  answer.value = state.draft;
  status.after(undo);
  undo.onclick = () => send(saves => saves.slice(0, -1));
  part(".right").onclick = () => send(saves => saves.at(-1)?.good ? saves : [...saves, {good: true}]);
  part(".wrong").onclick = () => {
    form.hidden = false;
    answer.focus();
    send(saves => saves.at(-1)?.good === false ? saves : [...saves, {good: false}]);
  };
  form.onsubmit = event => {
    event.preventDefault();
    const text = answer.value.trim();
    if (!text && domain.value === served) return answer.focus();
    // A teacher's task may not be a domain yet, and then the server would refuse its name.
    const expert = isTeachers && domain.value === served ? {} : {expert: domain.value};
    const said = {good: false, ...expert, ...text && {answer: text}};
    send(saves => [...saves, said]);
  };
  answer.oninput = () => {
    state.draft = answer.value;
    store();
  };
  answer.onkeydown = event => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      form.requestSubmit();
    }
  };
  show();
  section.querySelector(".feedback").hidden = false;
}

function isCorrection(said) {
  return Boolean(said.expert || said.answer);
}

function thanksFor(said) {
  if (!said) return "";
  if (said.good) return "Noted.";
  return isCorrection(said) ? "Your correction is in the inbox." : "Noted. What would be right?";
}

/** A canary's expert may not be among the champion's domains. */
export function fillDomains(select, domains, chosen) {
  const names = new Set([...domains, chosen, NO_DOMAIN]);
  select.replaceChildren(...[...names].map(name => new Option(name === NO_DOMAIN ? "None of these" : name, name)));
  select.value = chosen;
}
