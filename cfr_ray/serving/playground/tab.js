// What lasts for the tab's life. The browser deletes it when the tab closes.

// Servers under different prefixes of one origin share the storage.
const SERVER = new URL("..", import.meta.url).pathname;

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(SERVER + name));
  } catch {
    return null; // The user has blocked storage.
  }
}

/** Return whether it was stored. A tab has room for about 5 MB. */
export function keep(name, value) {
  try {
    sessionStorage.setItem(SERVER + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** Fill the API key's field from the tab, and store what is typed in it. */
export function keepKey(input) {
  input.value = recall("key") ?? "";
  if (input.value) input.hidden = false;
  input.addEventListener("input", () => keep("key", input.value));
}
