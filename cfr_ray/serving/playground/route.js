// A reply's `cfr` object in words. `model` is what was asked for: auto, base or a domain.

const CLOSE_CALL = 0.2;
const LIKELY = 0.05;
const SURE_FIELD = 0.8;
const ANYWAY = "To see its answer anyway, tick “Answer even what is unfamiliar”.";

export function heading(cfr, model) {
  if (cfr.via === "teacher") return cfr.teacher_model ? `Teacher: ${cfr.teacher_model}` : "Teacher";
  if (cfr.expert) return `Expert: ${cfr.expert}`;
  if (model === "base") return "Plain backbone";
  return cfr.via === "fallback" ? "No expert: refused" : "No expert: the plain backbone";
}

export function describe(cfr, model, finished) {
  if (cfr.via === "teacher") return handedOver(cfr);
  if (!cfr.expert && model !== "base" && cfr.warnings?.some(text => text.includes("needs an image"))) {
    return "This question needs an image. Add one, and ask again.";
  }
  if (cfr.via === "fallback" && cfr.warnings?.some(text => text.includes("min_confidence"))) {
    return `The expert was not sure enough to answer.${alternatives(cfr.alternatives)} ${ANYWAY}`;
  }
  if (cfr.via === "fallback" && cfr.familiarity >= 0 && ranked(cfr.scores).length) {
    return `This was taught to be out of scope. ${ANYWAY}`;
  }
  const choice = cfr.task && model === "auto" ? `This is a request of the task ${cfr.task}.`
    : model === "auto" ? routersChoice(cfr) : usersChoice(cfr, model);
  if (!cfr.expert) return choice;
  const source = {head: "Its classifier", lora: "Its LoRA"}[cfr.via] ?? "It";
  return finished ? `${choice} ${source} answered${confidence(cfr)}${alternatives(cfr.alternatives?.slice(1))}${toCheck(cfr.fields)}` : choice;
}

/** What an earlier turn keeps of `describe`. */
export function briefConfidence({expert, via, confidence: chance}) {
  if (!expert || via === "teacher") return "";
  return typeof chance === "number" ? `${percent(chance)} confidence` : "No estimate of confidence";
}

/** The scores rank the domains against each other, so one is high even when none fits.
 * They say nothing of the teacher's answer. */
export function scoresMislead(cfr) {
  return cfr.familiarity < 0 || cfr.via === "teacher";
}

/** The Gaussian router's scores sum to 1. The ridge router's have no scale. */
export function areShares(scores) {
  const values = Object.values(scores);
  return values.every(value => value >= 0) && Math.abs(values.reduce((a, b) => a + b, 0) - 1) < 1e-4;
}

export function ranked(scores) {
  return Object.entries(scores).sort((a, b) => b[1] - a[1]);
}

export function percent(share) {
  if (share > 0.99) return ">99%";
  return share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`;
}

function handedOver({task, decision}) {
  const why = decision === "audit" ? " The expert was sure, and this was an audit of it." : "";
  return `This was handed to the teacher${task ? `, as a request of the task ${task}` : ""}.${why}`;
}

function routersChoice(cfr) {
  const [first, second] = ranked(cfr.scores);
  if (!first) return "No domain has been learned, so no expert answered.";
  if (!cfr.expert) {
    return "This is unlike what any domain was taught, so no expert answered. "
      + `The nearest domain is ${first[0]}. ${ANYWAY}`;
  }
  const isClose = second && first[1] - second[1] < CLOSE_CALL;
  return isClose
    ? `The router chose ${cfr.expert}, in a close call with ${second[0]}.`
    : `The router chose ${cfr.expert} as the nearest domain.`;
}

function usersChoice(cfr, model) {
  if (!cfr.expert && model !== "base") return `This is unlike what ${model} was taught. ${ANYWAY}`;
  const [nearest] = ranked(cfr.scores)[0] ?? [];
  const chosen = `You chose ${cfr.expert ?? "the plain backbone"}.`;
  if (!nearest) return chosen;
  if (cfr.familiarity < 0) return `${chosen} The router finds this unlike what ${cfr.expert ? "it" : "any domain"} was taught.`;
  return `${chosen} The router would have chosen ${nearest === cfr.expert ? "it too" : nearest}.`;
}

function confidence({confidence: chance}) {
  if (typeof chance !== "number") return ". There is no estimate of how likely it is to be right.";
  const figure = percent(chance).replace(">", "over ").replace("<", "under ");
  return `, with ${figure} confidence. That is the chance that the answer is right.`;
}

function toCheck(fields = {}) {
  const unsure = Object.entries(fields).filter(([, {confidence: chance}]) => (chance ?? 1) < SURE_FIELD);
  const listed = unsure.map(([path, {confidence: chance}]) => `${path} (${percent(chance)})`);
  return listed.length ? ` Check these fields: ${listed.join(", ")}.` : "";
}

function alternatives(labels = []) {
  const likely = labels.filter(({probability}) => probability >= LIKELY);
  const listed = likely.map(({label, probability}) => `${label} (${percent(probability)})`);
  return listed.length ? ` It also considered ${listed.join(", ")}.` : "";
}
