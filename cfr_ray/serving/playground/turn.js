// One question and its answers on the page. Text from users and models is only ever set as text.

import * as route from "./route.js";

export class Turn {
  /** `question` is {text, images}. */
  constructor(question, model) {
    this.question = question;
    this.model = model;
    this.element = document.getElementById("turn").content.firstElementChild.cloneNode(true);
    this.#part(".asked p").textContent = question.text;
    this.#part(".asked ul").append(...question.images.map(thumbnail));
    this.routed = new Answer(this.#part(".routed"));
    this.plain = new Answer(this.#part(".plain"));
  }

  /** The question and its answer, as earlier turns of a later request. */
  get messages() {
    return [userMessage(this.question), {role: "assistant", content: this.routed.text.trim()}];
  }

  /** The turn as plain data, from which `restored` makes it again. */
  get stored() {
    const {question, model, cfr, finished} = this;
    return {question, model, cfr, finished, routed: this.routed.stored, plain: this.plain.stored};
  }

  static restored({question, model, cfr, finished, routed, plain}) {
    const turn = new Turn(question, model);
    turn.routed.restore(routed);
    turn.plain.restore(plain);
    if (cfr) turn.showRoute(cfr, finished);
    return turn;
  }

  showRoute(cfr, finished) {
    Object.assign(this, {cfr, finished});
    this.#part(".confidence").textContent = finished ? route.briefConfidence(cfr) : "";
    this.#part(".routed h2").textContent = route.heading(cfr, this.model);
    this.#part(".route").hidden = false;
    this.#part(".route p").textContent = route.describe(cfr, this.model, finished);
    const scores = route.scoresMislead(cfr) ? [] : route.ranked(cfr.scores);
    const [caption, format] = route.areShares(cfr.scores)
      ? ["How likely each domain is", route.percent]
      : ["The router's scores: higher is nearer", score => score.toFixed(2)];
    this.#part(".route h2").textContent = scores.length ? caption : "";
    this.#part(".route .bars").replaceChildren(...bars(scores, cfr.expert, format));
  }

  showLabels(labels) {
    const pairs = labels.map(each => [each.label, each.probability]);
    this.#part(".classes").hidden = !labels.length;
    this.#part(".classes .bars").replaceChildren(...bars(pairs, labels[0]?.label, route.percent));
  }

  /** Keep the question, its answer and its confidence. Clear the rest, which could be taken for a new result. */
  markEarlier() {
    this.element.classList.add("earlier");
    for (const each of this.element.querySelectorAll("[id]")) each.removeAttribute("id");
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}

class Answer {
  constructor(element) {
    this.element = element;
    this.output = element.querySelector("output");
  }

  get text() {
    return this.output.textContent;
  }

  get stored() {
    const {hidden, dataset} = this.element;
    const warnings = [...this.element.querySelector(".warnings").children].map(item => item.textContent);
    const mark = this.element.querySelector(".mark").textContent;
    return {hidden, id: dataset.replyId, text: this.text, warnings, mark};
  }

  restore({hidden, id, text, warnings, mark}) {
    this.element.hidden = hidden;
    this.add({id, cfr: {warnings}}, text);
    if (mark) this.mark(mark);
  }

  /** Take in a reply, or one chunk of a streamed reply. */
  add({id, cfr}, text) {
    if (id) this.element.dataset.replyId = id;
    this.output.append(this.text ? text : text.trimStart());
    if (cfr?.warnings) {
      const items = cfr.warnings.map(warning => create("li", {textContent: warning}));
      this.element.querySelector(".warnings").replaceChildren(...items);
    }
  }

  mark(textContent) {
    Object.assign(this.element.querySelector(".mark"), {textContent, hidden: false});
  }
}

export function userMessage({text, images}) {
  const content = images.filter(image => image.uri).map(image => ({type: "image_url", image_url: {url: image.uri}}));
  if (text || !content.length) content.push({type: "text", text: text || "(an image)"});
  return {role: "user", content};
}

export function thumbnail({name, uri, format, viewable}) {
  const why = uri ? `${format}\nNo preview` : "Too large to keep: no longer sent";
  const picture = viewable && uri
    ? create("img", {src: uri, alt: name})
    : create("span", {className: "placeholder", textContent: `${why}\n${name}`});
  return create("li", {title: name}, picture);
}

export function create(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function bars(pairs, chosen, format) {
  const values = pairs.map(([, value]) => value);
  const low = Math.min(0, ...values);
  const span = Math.max(1, ...values) - low;
  return pairs.map(([name, value]) => {
    const bar = create("div");
    bar.style.width = `${100 * (value - low) / span}%`;
    const className = name === chosen ? "bar chosen" : "bar";
    return create("div", {className}, create("span", {}, name), bar, create("span", {}, format(value)));
  });
}
