// The inbox's lists, as the page names them.

import {keyOf} from "./inbox_work.js";

/** Return each list as {name, title, about, total, items, at, isGroup, newDomain}.
 * An `at` past the items is its end. */
export function listsOf(inbox) {
  const list = (name, title, about, isGroup = false) => ({
    name, title, about, isGroup, at: null,
    total: inbox.totals[name], items: inbox.lists[name], newDomain: inbox.new_domains[name],
  });
  const group = ({name, topic, domain}) => domain
    ? list(name, `${domain}: ${topic}`, `These asked for ${domain}, which knows nothing like them. They may be a new intent.`, true)
    : list(name, topic, "These are alike, and no domain takes them. Label them to teach a new domain.", true);
  const unlessEmpty = (...lists) => lists.filter(each => each.total);
  return [
    list("doubtful", "Doubtful", "Replies that were marked wrong, or that the agent was unsure of."),
    list("corrections", "Corrections", "Better answers, which are yet to be learned."),
    ...inbox.groups.map(group),
    ...unlessEmpty(
      list("ungrouped", "In no group", "No domain knows these, and too few others are like them."),
      list("right", "Marked right", "Replies that were marked right, the latest first."),
      list("learned", "Learned", "Corrections and labels that the agent has learned."),
      list("other", "Other feedback", "Feedback that needs nothing more, such as on a request that was repeated."),
    ),
  ];
}

/** Return the list that continues `place`, which is {name, keys}.
 * A group's name may have changed, so that is the list with most of its requests. */
export function listAt(lists, place) {
  if (!place?.name.startsWith("group-")) return lists.find(list => list.name === place?.name);
  const keys = new Set(place.keys);
  const shared = list => list.items.filter(item => keys.has(keyOf(item))).length;
  return lists.find(list => (list.isGroup || list.name === "ungrouped") && 2 * shared(list) > keys.size);
}
