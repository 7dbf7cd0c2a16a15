// The page's state, and what each control does.

import * as api from "./api.js";
import {offerFeedback} from "./feedback.js";
import {readImage} from "./images.js";
import {Learning} from "./learn.js";
import {keep, keepKey, recall} from "./tab.js";
import {Tasks} from "./tasks.js";
import {Turn, create, thumbnail, userMessage} from "./turn.js";

const TYPING_PAUSE_MS = 300;
const HOW_TO_BEGIN = {
  on: "Drop a file of examples on this page, name the domain, and press Learn.",
  off: "To teach it from this page, start the server again with --learn.",
  forbidden: "Teaching it needs an API key with the scope learn.",
};
const $ = id => document.getElementById(id);
const key = () => $("key").value.trim();

const server = {classifies: false, release: null, models: null, logs: false, hasTeacher: false};
const learning = new Learning($("learning"), key, lookUpServer);
const tasks = new Tasks($("tasks"), key, lookUpServer);
let wantedModel = null; // The choice from before a reload, until the models are known.
let images = []; // For the next question.
let earlier = []; // The answered turns, which are sent with the next question.
let latest = null; // The turn whose results are shown in full.
let running = null; // The AbortController of the question that is being answered.
let reading = Promise.resolve(); // Ends when every chosen file has been read.
let lookups = 0; // Counted, so that a slow reply does not replace a later one.
let typing; // The timer that tries the key once the user pauses.

function say(id, text) {
  $(id).textContent = text;
  $(id).hidden = !text;
}

function showError(error) {
  say("error", error.message);
  if (error instanceof api.KeyError) {
    $("key").hidden = false;
    $("key").focus();
  }
}

// The server and its domains

async function lookUpServer() {
  const lookup = ++lookups;
  try {
    const {method, release, canary, log, teacher} = await api.health();
    server.logs = Boolean(log);
    $("logged").hidden = !log;
    server.hasTeacher = Boolean(teacher);
    $("handed").hidden = !teacher;
    if (teacher) tasks.refresh();
    else tasks.hide();
    showMode(method === "lear");
    showRelease(canary && canary === server.release ? canary : release);
    const [models] = await Promise.all([api.models(key()), learning.refresh()]);
    if (lookup === lookups) showModels(models);
  } catch (error) {
    if (lookup !== lookups) return;
    server.models = null;
    $("domains").textContent = error.message;
    $("begin").hidden = true;
    $("learning").hidden = false; // A key may learn, and not ask.
    if (error instanceof api.KeyError || error.status === 403) $("key").hidden = false;
  }
}

function showMode(classifies) {
  server.classifies = classifies;
  document.body.classList.toggle("classifies", classifies);
  $("file").multiple = !classifies;
  $("ask").textContent = classifies ? "Classify" : "Ask";
  $("hint").textContent = classifies ? "Choose an image" : "Add images";
}

function showRelease(release) {
  server.release = release;
  $("release").textContent = release ? `Release ${release}` : "No replica is ready";
}

function showModels(listed) {
  const models = server.models = listed.map(model => model.id);
  const names = new Map([["auto", "Chosen by the router"], ["base", "None: the plain backbone"]]);
  const domains = listed.filter(model => !names.has(model.id)).map(described);
  $("domains").textContent = domains.length ? `Known domains: ${domains.join(", ")}` : "No domain has been learned.";
  $("begin").hidden = domains.length > 0 || server.hasTeacher;
  $("begin-how").textContent = HOW_TO_BEGIN[learning.state];
  // A key that may only ask has no use for a word about learning.
  $("learning").hidden = learning.state === "forbidden";
  const chosen = wantedModel ?? $("model").value;
  wantedModel = null;
  $("model").replaceChildren(...models.map(model => new Option(names.get(model) ?? model, model)));
  $("model").value = models.includes(chosen) ? chosen : "auto";
  earlier.filter(turn => turn.routed.element.querySelector(".feedback").hidden).forEach(askForFeedback);
}

/** Return a domain's name, with what a request to it must have. */
function described({id, takes}) {
  return takes ? `${id} (takes ${takes.map(kind => kind === "image" ? "an image" : kind).join(" and ")})` : id;
}

// Images

async function addImages(files) {
  if (!running) clearResults();
  const problems = [];
  if (server.classifies && files.length > 1) {
    problems.push(`This server classifies one image at a time, so only ${files[0].name} was taken.`);
    files = files.slice(0, 1);
  }
  for (const file of files) {
    try {
      const image = await readImage(file);
      setImages(server.classifies ? [image] : [...images, image]);
    } catch (error) {
      problems.push(error.message);
    }
  }
  say("error", problems.join("\n"));
}

/** Files are read in the order in which they were chosen, and a question waits for them. */
function queueImages(list) {
  const files = [...list];
  if (files.length) reading = reading.then(() => addImages(files));
}

function setImages(chosen) {
  images = chosen;
  $("preview").hidden = !images.length;
  $("preview").replaceChildren(...images.map(image => {
    const onclick = () => {
      if (!running) clearResults();
      setImages(images.filter(each => each !== image));
    };
    const item = thumbnail(image);
    item.append(create("button", {type: "button", ariaLabel: `Remove ${image.name}`, onclick}, "×"));
    return item;
  }));
  say("notice", images.flatMap(image => image.notice ?? []).join("\n"));
}

// Asking

/** An answered turn stays as part of the chat. A classification or a failed turn goes. */
function clearResults() {
  if (earlier.includes(latest)) latest.markEarlier();
  else latest?.element.remove();
  latest = null;
}

function setRunning(controller) {
  running = controller;
  $("ask").disabled = Boolean(running);
  $("stop").hidden = !running;
  $("new").hidden = Boolean(running) || !earlier.length;
  $("question").placeholder = earlier.length ? "Ask a follow-up" : "Ask a question";
}

async function ask() {
  setRunning(new AbortController());
  const {signal} = running;
  try {
    await reading;
    clearTimeout(typing);
    if (!server.models) await lookUpServer();
    say("error", "");
    clearResults();
    await (server.classifies ? classify(signal) : chat(signal));
  } catch (error) {
    if (!signal.aborted) showError(error);
  } finally {
    setRunning(null);
    keepChat();
  }
}

function startTurn(text) {
  latest = new Turn({text, images}, $("model").value);
  $("turns").append(latest.element);
  latest.element.scrollIntoView({block: "nearest"});
  return latest;
}

function showRoute(turn, cfr, finished) {
  turn.showRoute(cfr, finished);
  if (cfr.release === server.release) return;
  showRelease(cfr.release);
  lookUpServer(); // Another release may have other domains.
}

function askForFeedback(turn) {
  const domains = (server.models ?? []).filter(model => model !== "auto" && model !== "base");
  if (server.logs) offerFeedback(turn.routed.element, turn.cfr ?? {}, domains, key);
}

async function classify(signal) {
  if (!images.length) throw new Error("Choose an image first.");
  const turn = startTurn("");
  try {
    const reply = await api.classify(turn.model, images[0].uri, key(), signal);
    turn.routed.add(reply, reply.labels[0]?.label ?? "");
    turn.showLabels(reply.labels);
    showRoute(turn, reply.cfr, true);
    askForFeedback(turn);
  } catch (error) {
    clearResults();
    throw error;
  } finally {
    if (turn.question.images !== images) clearResults(); // The image was changed meanwhile.
  }
}

async function chat(signal) {
  const text = $("question").value.trim();
  if (!text && !images.length) throw new Error("Type a question first.");
  const turn = startTurn(text);
  const system = $("system").value.trim();
  const messages = [
    ...system ? [{role: "system", content: system}] : [],
    ...earlier.flatMap(each => each.messages),
    userMessage(turn.question),
  ];
  $("question").value = "";
  setImages([]);

  const comparison = new AbortController();
  signal.addEventListener("abort", () => comparison.abort());
  const compares = $("compare").checked && turn.model !== "base" && server.models?.includes("base");
  const answered = stream(turn, turn.routed, turn.model, messages, signal);
  const compared = compares && compare(turn, messages, comparison.signal);
  try {
    await answered;
  } catch (error) {
    const wasStopped = signal.aborted;
    turn.routed.mark(wasStopped ? "Cut short: you stopped it." : "Cut short by an error.");
    if (!wasStopped || !turn.routed.text) {
      comparison.abort();
      takeBack(turn);
      throw error;
    }
  }
  earlier.push(turn);
  askForFeedback(turn);
  await compared;
}

/** The plain backbone gets the same messages. If it fails, the expert's answer still stands. */
async function compare(turn, messages, signal) {
  turn.plain.element.hidden = false;
  try {
    await stream(turn, turn.plain, "base", messages, signal);
  } catch (error) {
    turn.plain.mark(signal.aborted ? "Cut short: it was stopped." : error.message);
  }
}

async function stream(turn, answer, model, messages, signal) {
  const fields = {
    ...$("force").checked && {force: true},
    ...server.hasTeacher && model === "base" && {teacher: false},
  };
  for await (const chunk of api.chat(model, messages, fields, key(), signal)) {
    const {delta, finish_reason: ending} = chunk.choices?.[0] ?? {};
    answer.add(chunk, delta?.content ?? "");
    if (chunk.cfr && answer === turn.routed) showRoute(turn, chunk.cfr, Boolean(ending));
    if (ending === "length") answer.mark("Cut short: it reached the limit on an answer's length.");
  }
}

/** Put an unanswered question back in the form. Any part of an answer stays until the next try. */
function takeBack(turn) {
  $("question").value = [turn.question.text, $("question").value].filter(Boolean).join("\n");
  setImages([...turn.question.images, ...images]);
  if (!turn.routed.text) clearResults();
}

function newChat() {
  earlier = [];
  latest = null;
  $("turns").replaceChildren();
  say("error", "");
  setRunning(null);
  keepChat();
  $("question").focus();
}

// The chat lasts for the tab's life

/** If the tab has no room for the images, they are left out, the oldest first. */
function keepChat() {
  const unanswered = running && !earlier.includes(latest) ? latest?.question : null;
  const draft = {
    text: [unanswered?.text, $("question").value].filter(Boolean).join("\n"),
    images: [...new Set([...unanswered?.images ?? [], ...images])],
  };
  const turns = earlier.map(turn => turn.stored);
  const chat = structuredClone({turns, draft, system: $("system").value, model: wantedModel ?? $("model").value});
  const kept = [...chat.turns.map(turn => turn.question), chat.draft].flatMap(question => question.images);
  while (!keep("chat", chat) && kept.length) kept.shift().uri = null;
}

function restoreChat() {
  const chat = recall("chat");
  if (!chat) return;
  earlier = chat.turns.map(Turn.restored);
  latest = earlier.at(-1) ?? null;
  earlier.slice(0, -1).forEach(turn => turn.markEarlier());
  $("turns").append(...earlier.map(turn => turn.element));
  $("question").value = chat.draft.text;
  setImages(chat.draft.images.filter(image => image.uri));
  const lost = chat.draft.images.filter(image => !image.uri);
  say("error", lost.map(image => `${image.name} was too large to keep. Add it again.`).join("\n"));
  $("system").value = chat.system;
  $("system").parentElement.open = Boolean(chat.system);
  wantedModel = chat.model;
  setRunning(null);
}

// Controls

$("form").onsubmit = event => {
  event.preventDefault();
  if (!running) ask();
};
$("question").onkeydown = event => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("form").requestSubmit();
  }
};
$("stop").onclick = () => running?.abort();
$("new").onclick = newChat;
$("key").oninput = () => {
  server.models = null;
  say("error", "");
  clearTimeout(typing);
  typing = setTimeout(lookUpServer, TYPING_PAUSE_MS);
};
$("file").onchange = event => {
  queueImages(event.target.files);
  event.target.value = ""; // So that the same file can be chosen again.
};
document.ondrop = event => {
  if (learning.takes(event)) return;
  if (event.target instanceof HTMLTextAreaElement && !event.dataTransfer.files.length) return;
  event.preventDefault();
  queueImages(event.dataTransfer.files);
};
document.onpaste = event => queueImages(event.clipboardData.files);
window.onpagehide = keepChat;

keepKey($("key"));
restoreChat();
lookUpServer();
