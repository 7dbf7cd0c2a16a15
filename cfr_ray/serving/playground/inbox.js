// The inbox: one request at a time, to correct or label.

import * as api from "./api.js";
import {fillDomains} from "./feedback.js";
import {showFigures} from "./figures.js";
import {showConversation} from "./inbox_conversation.js";
import {learnCommands, learnControls} from "./inbox_learning.js";
import {listAt, listsOf} from "./inbox_lists.js";
import {Work, keyOf} from "./inbox_work.js";
import {Learning} from "./learn.js";
import {keep, keepKey, recall} from "./tab.js";
import {create} from "./turn.js";

const NO_DOMAIN = "base";
const TYPING_PAUSE_MS = 300;
const MOST_SUGGESTIONS = 6;
const MOST_LISTED = 20000;
const $ = id => document.getElementById(id);
const key = () => $("key").value.trim();

const work = new Work(key, showProgress);
const learning = new Learning($("learning"), key, () => load());
let inbox = null;
let lists = [];
let list = null;
let shown = null; // The key of the request that is on the card.
let listed = 200; // How many requests of each list are asked for.
let loads = 0; // Counted, so that a slow reply does not replace a later one.
let isLoading = false;
let isStale = false; // Whether something was saved after the lists were asked for.
let hasTyped = false; // Whether Ctrl+Z belongs to the text.
let typing;

const current = () => list?.items[list.at];
const servedBy = item => item.served_by ?? NO_DOMAIN;
const isSettled = item => Boolean(work.feedbackOn(item)?.answer || work.feedbackOn(item)?.good);

/** Return what the fields hold when nothing has been typed. */
function stored(item) {
  const feedback = work.feedbackOn(item);
  return {answer: feedback?.answer ?? "", domain: feedback?.expert ?? servedBy(item)};
}

function showError(message) {
  Object.assign($("error"), {textContent: message, hidden: !message});
}

/** Read the lists again. `wanted` is a request to go to. */
async function load(wanted) {
  const number = ++loads;
  $("summary").textContent = "Reading the log…";
  try {
    [isLoading, isStale] = [true, false];
    await work.sent();
    const {confirmed} = work;
    const [loaded] = await Promise.all([api.call(`v1/inbox?most=${listed}`, key()).then(api.json), learning.refresh()]);
    if (number !== loads) return;
    work.forgetSaved(confirmed);
    showInbox(loaded, wanted);
  } catch (error) {
    if (number !== loads) return;
    isStale = true;
    $("summary").textContent = error.message;
    if (error instanceof api.KeyError || error.code === "insufficient_scope") {
      $("inbox").hidden = true;
      $("key").hidden = false;
      $("key").focus();
    }
  } finally {
    if (number === loads) isLoading = false;
  }
}

function showInbox(loaded, wanted) {
  const [before, place] = [list, list ? placeNow() : recall("inbox place")];
  const isSameRelease = inbox?.release === loaded.release;
  inbox = loaded;
  lists = listsOf(inbox);
  const labelled = inbox.by_teacher ? ` The teacher answered ${inbox.by_teacher.toLocaleString("en")}, which are model-labelled.` : "";
  $("summary").textContent = inbox.requests
    ? `${inbox.requests.toLocaleString("en")} ${inbox.requests === 1 ? "request" : "requests"}, judged by release ${inbox.release}.${labelled}`
    : "Nothing has been asked yet. Ask a question, and it appears here if it needs you.";
  showFigures(inbox);
  $("inbox").hidden = false;
  const same = listAt(lists, place);
  if (same) {
    const at = same.items.findIndex(item => keyOf(item) === place.key);
    same.at = at < 0 ? null : at;
    // A new release regroups what is left, and the last label may not fit another request.
    if (isSameRelease) Object.assign(same, {naming: before.naming, lastLabel: at < 0 ? "" : before.lastLabel});
    if (before && !place.key && same.items.every(isSettled)) same.at = same.items.length;
  }
  // An empty list stays open only for someone who has just emptied it, or chosen it.
  const stays = same && (same.total || before?.total || before?.isChosen);
  if (!wanted || !goTo(wanted)) choose(stays ? same : lists.find(each => each.total) ?? lists[0]);
  if (document.activeElement === document.body) focusAnswer();
}

function placeNow() {
  return {name: list.name, key: current() && keyOf(current()), keys: list.isGroup ? list.items.map(keyOf) : []};
}

/** Show a request, in its `list` if it is still there. Return whether any list has it. */
function goTo(request) {
  const position = each => each.items.findIndex(item => keyOf(item) === keyOf(request));
  const holders = lists.filter(each => position(each) >= 0);
  const holder = holders.find(each => each.name === request.list) ?? holders[0];
  if (!holder) return false;
  holder.at = position(holder);
  choose(holder);
  focusAnswer();
  return true;
}

/** A list opens at its first request that still needs an answer. */
function choose(chosen) {
  list = chosen;
  list.at ??= Math.max(0, list.items.findIndex(item => !isSettled(item)));
  $("lists").replaceChildren(...lists.map(each => create(
    "button",
    {type: "button", ariaPressed: String(each === list), onclick: () => openList(each)},
    `${each.title} · ${each.total}`,
  )));
  const button = $("lists").children[lists.indexOf(list)];
  $("lists").scrollLeft = button.offsetLeft - $("lists").offsetLeft;
  $("about").textContent = list.about;
  showCase();
  showLearning();
}

function openList(chosen) {
  chosen.isChosen = true;
  choose(chosen);
  focusAnswer();
  if (isStale) load();
}

function move(step) {
  list.at = Math.min(Math.max(list.at + step, 0), list.items.length);
  showCase();
  focusAnswer();
  if (!current() && isStale) load();
}

function focusAnswer() {
  $("answer").focus();
  if (current() && !work.draftOf(current())) $("answer").select();
}

function showCase() {
  const item = current();
  keep("inbox place", placeNow());
  $("case").hidden = !item;
  if (item && keyOf(item) !== shown) {
    showConversation(item, key);
    showError("");
    hasTyped = false;
  }
  shown = item && keyOf(item);
  if (item) {
    const {answer, domain} = work.draftOf(item) ?? stored(item);
    fillDomains($("domain"), [...Object.keys(inbox.answers), servedBy(item)], domain);
    if ($("answer").value !== answer) $("answer").value = answer;
    $("answer").placeholder = repeatedLabel() ? `Enter saves: ${repeatedLabel()}` : "The right answer";
    suggest();
  }
  showProgress();
}

/** In a group, requests that are alike stand side by side, so Enter alone repeats the last label. */
function repeatedLabel() {
  return list.isGroup && !isSettled(current()) && list.lastLabel || "";
}

/** Show what is saved and what is not. It leaves the fields alone. */
function showProgress() {
  const {failures, lastAction} = work;
  $("failures").hidden = !failures.length;
  $("failed").textContent = `Not saved: ${failures.length}`;
  $("failures").querySelector("ul").replaceChildren(...failures.map(failureLine));
  if (!list) return;
  const item = current();
  const saved = list.items.filter(each => isSettled(each) && !work.stateOf(each)).length;
  const end = list.total ? `the end, with ${saved} saved.` : "none.";
  $("place").textContent = `${list.title}: ${item ? `${list.at + 1} of ${list.total}${stateOf(item)}` : end}`;
  $("more").hidden = list.total <= list.items.length || listed === MOST_LISTED;
  $("remove").hidden = !item || !work.feedbackOn(item);
  Object.assign($("undo"), {disabled: !lastAction, title: lastAction?.title ?? ""});
  $("right").disabled = Boolean(item) && holdsCorrection();
}

function stateOf(item) {
  const [state, feedback] = [work.stateOf(item), work.feedbackOn(item)];
  const words = state === "failed" ? "not saved"
    : state ? "saving…"
    : work.draftOf(item) ? "typed, not saved yet"
    : feedback?.answer ? "saved"
    : feedback?.good ? "marked right"
    : feedback?.expert && feedback.expert !== servedBy(item) ? "domain saved"
    : feedback?.good === false ? "marked wrong"
    : item.feedback ? null : item.reason;
  return words ? ` · ${words}` : "";
}

function failureLine(failure) {
  const {title, feedback, error} = failure;
  const said = feedback?.answer ?? (feedback?.good ? "right" : feedback?.expert ?? "an undo");
  const discard = () => {
    work.discard(failure);
    if (list) showCase();
    else showProgress();
  };
  return create("li", {}, `${title} → ${said}. ${error} `, create("button", {type: "button", onclick: discard}, "Discard"));
}

function showLearning() {
  const update = create("button", {type: "button", onclick: () => load()}, "Show what can be learned");
  let parts = [];
  if (learning.state === "on") parts = [...learnControls(learning, inbox, list, work), ...isStale && !list.newDomain ? [update] : []];
  if (learning.state === "off") parts = isStale ? [update] : learnCommands(inbox, list);
  const focused = document.activeElement;
  $("to-learn").replaceChildren(...parts);
  if ($("to-learn").contains(focused)) focused.focus();
}

/** The domain's own answers, and those given in this list, the latest first. */
function suggest() {
  const domain = $("domain").value;
  const typed = work.draftOf(current()) ? $("answer").value.trim().toLowerCase() : "";
  const given = list.items.map(stored).filter(each => each.answer && each.domain === domain);
  const own = Object.hasOwn(inbox.answers, domain) ? inbox.answers[domain] : [];
  const known = new Set([...given.map(each => each.answer).reverse(), ...own]);
  const place = text => text.toLowerCase().indexOf(typed);
  const fitting = [...known].filter(text => place(text) >= 0).sort((a, b) => Boolean(place(a)) - Boolean(place(b)));
  $("suggestions").replaceChildren(...fitting.slice(0, MOST_SUGGESTIONS).map(text => create(
    "button",
    {type: "button", tabIndex: -1, onclick: () => save(text)},
    text,
  )));
}

function noteDraft() {
  const draft = {answer: $("answer").value, domain: $("domain").value};
  const {answer, domain} = stored(current());
  work.setDraft(current(), draft.answer === answer && draft.domain === domain ? null : draft);
  showError("");
  suggest();
  showProgress();
}

/** Return whether the fields say something else than the reply did. */
function holdsCorrection() {
  const answer = $("answer").value.trim();
  return (answer !== "" && answer !== current().answer) || $("domain").value !== servedBy(current());
}

function save(answer = $("answer").value.trim()) {
  const item = current();
  const expert = $("domain").value;
  if (!answer && expert === stored(item).domain) {
    answer = repeatedLabel();
    if (!answer) return showError("Type the right answer, choose another domain, or say that the reply was right.");
  }
  list.lastLabel = answer;
  // A teacher's task may not be a domain yet, and then the server would refuse its name.
  const isTeachersTask = item.via === "teacher" && expert === servedBy(item);
  const isRight = (isTeachersTask || expert === item.expert) && answer === item.answer;
  record(isRight ? {good: true} : {...!isTeachersTask && {expert}, ...answer && {answer}});
  move(1);
}

/** What has been typed is never dropped: it is saved as the answer. */
function markRight() {
  if (holdsCorrection()) return save();
  record({good: true});
  move(1);
}

function record(feedback) {
  work.save(current(), feedback, list.name);
  noteChange();
}

function noteChange() {
  isStale = true;
  showLearning();
}

function undo() {
  if (!work.lastAction) return;
  const action = work.undo();
  noteChange();
  showProgress();
  const isHere = list.items.some(item => keyOf(item) === keyOf(action));
  if (!isHere) return load(action);
  goTo({...action, list: list.name});
  if (isLoading) load(); // The lists that are on their way lack this undo.
}

function changeList(step) {
  openList(lists[(lists.indexOf(list) + step + lists.length) % lists.length]);
}

/** Return the first suggestion, if it only adds to what has been typed. */
function completion() {
  const {value, selectionStart} = $("answer");
  const first = $("suggestions").firstChild?.textContent;
  return selectionStart === value.length && first?.toLowerCase().startsWith(value.toLowerCase()) ? first : null;
}

function complete() {
  $("answer").value = completion();
  noteDraft();
}

/** The action for a key, unless the focused control needs that key itself. */
function actionFor(event) {
  const {value, selectionStart} = $("answer");
  const inAnswer = event.target === $("answer");
  const inDomain = event.target === $("domain");
  const movesFreely = !inDomain && !(inAnswer && value.includes("\n") && selectionStart > 0);
  const hasControl = event.ctrlKey || event.metaKey;
  switch (event.key) {
    case "Enter":
      if (!current() || event.shiftKey) return null;
      if (hasControl) return markRight;
      return inAnswer || inDomain ? save : null;
    case "z": return hasControl && !event.shiftKey && !(inAnswer && hasTyped) ? undo : null;
    case "ArrowRight": return inAnswer && completion() ? complete : null;
    case "ArrowDown": return movesFreely ? () => move(1) : null;
    case "ArrowUp": return movesFreely ? () => move(-1) : null;
    case "PageDown": return () => changeList(1);
    case "PageUp": return () => changeList(-1);
    default: return null;
  }
}

document.onkeydown = event => {
  if ($("inbox").hidden || event.isComposing || event.altKey || event.target.closest(".learning, #key")) return;
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  if (!(event.repeat && ["Enter", "z"].includes(event.key))) action();
};
$("form").onsubmit = event => {
  event.preventDefault();
  save();
};
$("answer").oninput = () => {
  hasTyped = true;
  noteDraft();
};
$("domain").onchange = noteDraft;
$("right").onclick = markRight;
$("remove").onclick = () => {
  const draft = work.draftOf(current());
  record(null);
  work.setDraft(current(), draft);
  move(0);
};
$("undo").onclick = undo;
$("previous").onclick = () => move(-1);
$("next").onclick = () => move(1);
$("refresh").onclick = () => load();
$("more").onclick = () => {
  listed = Math.min(2 * listed, MOST_LISTED);
  load();
};
$("resend").onclick = () => {
  work.resend();
  showProgress();
  load();
};
// The focus stays in the key's field until Enter, so that no keystroke meant for it judges a reply.
$("key").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(load, TYPING_PAUSE_MS);
};
$("key").onkeydown = event => {
  if (event.key !== "Enter" || $("inbox").hidden) return;
  event.preventDefault();
  focusAnswer();
};
window.onbeforeunload = event => { if (work.isAtRisk) event.preventDefault(); };

keepKey($("key"));
showProgress();
load();
