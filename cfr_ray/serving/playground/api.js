// Calls to the server. Each failure is thrown with a message that a user can act on.

/** The server's limit on a request. It is checked here too, because a browser that is refused
 * during an upload may report only a network failure. */
export const MAX_BODY_BYTES = 32 * 2 ** 20;

const GONE = "The server cannot be reached. Check that it is running, then try again.";
const BROKEN = "The connection to the server was lost before the answer ended.";
const TOO_LARGE = "The images are too large to send together. Remove some, use smaller ones, "
  + "or start a new chat if earlier turns have images.";

/** The key is missing, refused, or cannot be sent. */
export class KeyError extends Error {}

export async function health() {
  const response = await reach("health");
  // With no replica ready, the status is 503 and the body is as usual.
  const body = await response.json().catch(() => null);
  if (!body?.status) throw new Error(GONE);
  return body;
}

/** Return each model as {id, takes}. */
export async function models(key) {
  const {data} = await json(await call("v1/models", key));
  return data.filter(model => !model.merged_into);
}

export async function classify(model, image, key, signal) {
  return json(await call("v1/classify", key, {model, image}, signal));
}

/** `fields` are a reply's `id`, and any of `answer`, `expert` and `good`. */
export async function feedback(fields, key) {
  return json(await call("v1/feedback", key, fields));
}

export async function inbox(key) {
  return json(await call("v1/inbox", key));
}

/** Return what each task has taken over from the teacher. */
export async function tasks(key) {
  return json(await call("v1/tasks", key));
}

/** A logged image, as a data: URI. */
export async function loggedImage(name, key) {
  return (await json(await call(`v1/inbox/images/${name}`, key))).uri;
}

/** Return the latest jobs, the domains, and the numbers of the champion and the challenger. */
export async function learning(key) {
  return json(await call("v1/learning", key));
}

/** With `newAnswers`, a label that looks like a known one, mistyped, is learned as it is. */
export async function learnCorrections(domain, key, newAnswers = false) {
  await call("v1/learning/corrections", key, {domain, new_answers: newAnswers});
}

export async function learnRequests(domain, requests, key) {
  await call("v1/learning/requests", key, {domain, requests: requests.map(({id, index}) => ({id, index}))});
}

/** Upload the files and make their job. If that fails, the uploads are deleted. */
export async function learnFile(domain, rows, tests, {extend, skipBadRows, holdOut}, key) {
  const ids = [];
  try {
    for (const file of tests ? [rows, tests] : [rows]) ids.push(await upload(file, key));
    const [training_file, validation_file] = ids;
    const settings = holdOut ? {"data.holdout": 0.1} : {};
    const fields = {model: extend ? domain : "base", suffix: domain, skip_bad_rows: skipBadRows};
    await call("v1/fine_tuning/jobs", key, {...fields, settings, training_file, validation_file});
  } catch (error) {
    await Promise.allSettled(ids.map(id => send(`v1/files/${id}`, key, {method: "DELETE"})));
    throw error;
  }
}

async function upload(file, key) {
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read. If it has changed, choose it again. If it is a folder, zip it.`);
  });
  const body = new FormData();
  body.append("purpose", "fine-tune");
  body.append("file", file);
  return (await json(await send("v1/files", key, {method: "POST", body}))).id;
}

export async function cancelJob(id, key) {
  await call(`v1/fine_tuning/jobs/${id}/cancel`, key, {});
}

export async function outcome(id, key) {
  return json(await call(`v1/learning/jobs/${id}`, key));
}

/** `action` is "promote" or "rollback". The server refuses it if either alias has moved since. */
export async function moveRelease(action, {release, champion, challenger}, key) {
  await call(`v1/learning/${action}`, key, {release, champion, challenger});
}

/** Yield each chunk of a streamed chat completion. `fields` are any of `force` and `teacher`. */
export async function* chat(model, messages, fields, key, signal) {
  const body = {model, messages, stream: true, ...fields};
  const response = await call("v1/chat/completions", key, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  while (true) {
    const {done, value} = await reader.read().catch(() => ({done: true}));
    if (done) throw new Error(BROKEN);
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter(each => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(sentence(chunk.error.message ?? BROKEN));
      yield chunk;
    }
  }
}

/** Send a GET, or a POST of `fields`. An error from the server has its `status` and `code`. */
export async function call(path, key, fields, signal) {
  const options = {signal};
  if (fields) {
    options.method = "POST";
    options.body = new Blob([JSON.stringify(fields)], {type: "application/json"});
    if (options.body.size > MAX_BODY_BYTES) throw new Error(TOO_LARGE);
  }
  return send(path, key, options);
}

async function send(path, key, options) {
  const response = await reach(path, {...options, headers: authorization(key)});
  if (response.ok) return response;
  const {message, code} = (await response.json().catch(() => null))?.error ?? {};
  const {status} = response;
  throw Object.assign(refusal(status, message, key, options.body instanceof FormData), {status, code});
}

function reach(path, options) {
  return fetch(path, options).catch(() => { throw new Error(GONE); });
}

export function json(response) {
  return response.json().catch(() => { throw new Error(BROKEN); });
}

function authorization(key) {
  // A header holds only Latin-1.
  const [odd] = key.match(/[^\x20-\x7e\xa0-\xff]/u) ?? [];
  if (odd) {
    const what = /[‘’“”]/.test(odd) ? `a curly quote (${odd})` : "a character that cannot be sent";
    throw new KeyError(`The key has ${what}, perhaps from copying it out of a document. Type it again.`);
  }
  return key ? {Authorization: `Bearer ${key}`} : {};
}

function refusal(status, message, key, isUpload) {
  if (status === 401) {
    return new KeyError(key
      ? "The server refused this API key. Check it, and type it again."
      : "This server needs an API key. Type it at the top of the page.");
  }
  if (status === 413 && !isUpload) return new Error(TOO_LARGE);
  if (message) return new Error(sentence(message));
  // The reply is not ours, so it comes from a proxy.
  return new Error(status >= 502 ? GONE : `The request failed with status ${status}.`);
}

/** The server's messages may begin in lower case. A parameter's name is left as it is. */
function sentence(message) {
  return message.replace(/^[a-z](?=[a-z]* )/, letter => letter.toUpperCase());
}
