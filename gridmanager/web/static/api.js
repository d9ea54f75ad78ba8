// Requests to the manager. The secret is in localStorage, which unlike a cookie belongs to one port.

/** The status is 0 if no answer came. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message.charAt(0).toUpperCase() + message.slice(1));
    this.status = status;
  }
}

/** Seconds after which a request is given up, as a tunnel or a stopped manager may never answer. */
const PATIENCE = 20;

export const isSignedIn = () => localStorage.getItem("secret") !== null;

export async function signIn(code) {
  const reply = await send("/page/enter", {}, undefined, code.replace(/[^A-Za-z0-9]/g, ""));
  localStorage.setItem("secret", JSON.parse(reply).secret);
}

export const get = async (path, signal) => JSON.parse(await request(path, undefined, signal));
export const post = async (path, body, signal, seconds) =>
  JSON.parse(await request(path, body, signal, seconds));

export const getLines = (path, signal) => postLines(path, undefined, signal);

export async function postLines(path, body, signal, seconds) {
  const text = await request(path, body, signal, seconds);
  const values = text
    .split("\n")
    .filter(Boolean)
    .map((line) => JSON.parse(line));
  const last = values.at(-1);
  if (last?.["!error"]) throw new Refusal(last["!error"], last.status);
  return values;
}

async function request(path, body, signal, seconds) {
  const secret = localStorage.getItem("secret");
  try {
    return await send(path, body, signal, secret, seconds);
  } catch (error) {
    if (error.status === 401) {
      if (localStorage.getItem("secret") === secret) localStorage.removeItem("secret");
      location.reload();
    }
    throw error;
  }
}

async function send(path, body, signal, bearer, seconds = PATIENCE) {
  const late = new AbortController();
  const timer = setTimeout(() => late.abort(), 1000 * seconds);
  let response, text;
  try {
    response = await fetch(path, {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers: { Authorization: `Bearer ${bearer}` },
      signal: AbortSignal.any([late.signal, signal ?? late.signal]),
    });
    text = await response.text();
  } catch {
    signal?.throwIfAborted();
    throw new Refusal("the manager does not answer", 0);
  } finally {
    clearTimeout(timer);
  }
  signal?.throwIfAborted();
  if (response.ok) return text;
  throw new Refusal(text.startsWith("{") ? JSON.parse(text).error : response.statusText, response.status);
}
