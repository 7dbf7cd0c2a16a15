// A logged conversation and its reply. Logged text is only ever set as text.

import * as api from "./api.js";
import {create} from "./turn.js";

const $ = id => document.getElementById(id);

/** Show it from the question that was answered. The turns before that are folded away. */
export function showConversation(item, key) {
  const {turns} = item;
  const images = [...item.images];
  const judged = Math.max(0, turns.findLastIndex(turn => turn.role === "user"));
  const elements = turns.map((turn, at) => create(
    "div",
    {className: at === judged ? "last" : ""},
    ...turns.length > 1 ? [create("b", {}, turn.role)] : [],
    ...turn.parts.map(part => part === null ? picture(images.shift(), key) : create("span", {}, part)),
    create("span", {}, spoken("", turn.calls)),
  ));
  Object.assign($("earlier"), {hidden: !judged, open: false});
  $("earlier").querySelector("summary").textContent = `${judged} earlier ${judged === 1 ? "message" : "messages"}`;
  $("earlier").querySelector("div").replaceChildren(...elements.slice(0, judged));
  $("conversation").replaceChildren(...elements.slice(judged));
  $("conversation").scrollTop = 0;

  $("served").textContent = `${whoReplied(item)}: ${spoken(item.answer, item.calls)}`;
}

function whoReplied({via, expert, confidence}) {
  if (via === "teacher") return "The teacher replied";
  if (!expert) return "No expert answered. The reply was";
  return `${expert}${confidence === null ? "" : `, ${Math.round(100 * confidence)}% sure,`} replied`;
}

function spoken(text, calls) {
  return [text, ...calls.map(call => `${call.name}(${call.arguments})`)].filter(Boolean).join("\n");
}

function picture(name, key) {
  const image = create("img", {alt: "An image"});
  api.loggedImage(name, key()).then(uri => { image.src = uri; }, error => { image.alt = error.message; });
  return image;
}
