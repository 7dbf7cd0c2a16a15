// What can be learned from the inbox: buttons, or commands where the server does not learn.

import {keyOf} from "./inbox_work.js";
import {create} from "./turn.js";

const note = text => create("p", {className: "quiet"}, text);

/** Return the controls that learn the labels of `list`, and each domain's corrections. */
export function learnControls(learning, inbox, list, work) {
  async function saved() {
    await work.sent();
    if (work.failures.length) throw new Error("Some feedback is not saved. Send it again, or discard it, first.");
  }
  const controls = Object.entries(inbox.corrections).map(([domain, count]) => learning.correctionsButton(domain, count, saved));
  if (!list.newDomain) return controls;
  // The form holds a typed name, so it outlasts a refresh, and reads the list's latest rows.
  list.naming ??= {};
  const {naming} = list;
  naming.list = list;
  naming.form ??= learning.groupForm(() => labelled(naming.list, work), list.newDomain.name, saved);
  return [naming.form, ...controls];
}

/** Return the commands that do the same. */
export function learnCommands(inbox, list) {
  if (!inbox.commands) {
    return [note("This server does not learn. Whoever runs it can learn what you save, or restart it with --learn.")];
  }
  const block = (name, what) => !inbox.commands[name] ? [] : [
    note(`To learn ${what}, paste this into a terminal on the server's machine:`),
    create("pre", {}, inbox.commands[name].join("\n")),
  ];
  const blocks = [...list.newDomain ? block(list.name, "this list's labels as a new domain") : [], ...block("corrections", "the corrections")];
  return [...blocks, note(blocks.length
    ? "A server that is started with --learn has a button for this."
    : "Save some answers, and the commands that learn them appear here.")];
}

/** The page may hold only a part of the list, so the server names its labelled rows too. */
function labelled(list, work) {
  const rows = new Map(list.newDomain.rows.map(([id, index]) => [keyOf({id, index}), {id, index}]));
  for (const item of list.items) {
    const {answer, expert = item.served_by ?? "base"} = work.feedbackOn(item) ?? {};
    if (answer && expert === "base") rows.set(keyOf(item), item);
    else rows.delete(keyOf(item));
  }
  return [...rows.values()];
}
