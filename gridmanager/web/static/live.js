// Keeps what is shown up to date. The manager's events say when to look again, and each part of the page
// then asks for just what it shows. So the cost follows the size of the screen, and not the rate of events.

import { Refusal, post } from "./api.js";
import { now } from "./format.js";

const REST = { least: 700, most: 15_000, times: 9 };
/** Seconds: how long one question waits for events, and how much later than that its answer may come. */
const FEED = { wait: 4, grace: 5 };
const watches = new Set();
let connected = true;
let heard = null;
let tell = () => {};

/** What is shown is current only while the feed answers, and each part has been answered since it did not. */
function report() {
  const current = connected && ![...watches].some((watch) => watch.behind);
  if (current) heard = now();
  tell(current, heard);
}

export class Watch {
  #timer;
  #controller;
  #running = false;
  #stale = false;
  #rested = 0;
  #due = 0;
  /** It has missed an answer. */
  behind = false;

  /**
   * `update(signal)` runs at `refresh()`, after events if `events`, and anyway `every` so many seconds, or as
   * many as it returns. `failed(message)` is told of a refusal. It all ends when `lifetime` is aborted.
   */
  constructor(lifetime, update, failed, { every = 30, events = true } = {}) {
    Object.assign(this, { update, failed, every, events });
    watches.add(this);
    lifetime.addEventListener("abort", () => {
      watches.delete(this);
      this.#cancel();
    });
  }

  async refresh() {
    if (!watches.has(this)) return;
    this.#cancel();
    const { signal } = (this.#controller = new AbortController());
    const start = performance.now();
    let seconds = this.every;
    [this.#running, this.#stale] = [true, false];
    try {
      seconds = (await this.update(signal)) ?? seconds;
      if (!signal.aborted) this.behind = false;
    } catch (error) {
      if (signal.aborted) return;
      this.behind = this.#stale = error.status === 0;
      if (!(error instanceof Refusal)) reportError(error);
      else if (error.status) this.failed(error.message);
    }
    if (signal.aborted) return;
    report();
    // A costly question is asked seldom, so that it takes about a tenth of the manager's time.
    const end = performance.now();
    const cost = this.behind ? 0 : end - start;
    this.#rested = end + Math.min(Math.max(REST.times * cost, REST.least), REST.most);
    [this.#running, this.#due] = [false, end + 1000 * seconds];
    this.plan();
  }

  plan(stale = false) {
    this.#stale ||= stale;
    clearTimeout(this.#timer);
    const time = this.#stale ? this.#rested : Math.max(this.#rested, this.#due);
    if (this.#running || document.hidden || !connected || time === Infinity) return;
    this.#timer = setTimeout(() => this.refresh(), time - performance.now());
  }

  #cancel() {
    clearTimeout(this.#timer);
    this.#controller?.abort();
  }
}

export function refreshAll() {
  for (const watch of watches) watch.refresh();
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Follow the events for ever. `told(current, since)` hears whether the page is current, and when it was. */
export async function follow(told) {
  tell = told;
  const stir = () => watches.forEach((watch) => watch.plan(watch.events));
  const ask = (question) =>
    post("/v1/events/query", question, undefined, (question.timeout ?? 0) + FEED.grace);
  let seen = null;
  let busy = false;
  for (;;) {
    // A browser allows six connections to one port, for all its tabs together.
    if (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
      seen = null;
    }
    try {
      const { last } = await ask({});
      const returned = !connected;
      connected = true;
      if (returned) refreshAll();
      report();
      if (last !== seen) {
        [seen, busy] = [last, true];
        stir();
        await sleep(REST.least);
      } else {
        await ask({ after: seen, timeout: busy ? 2 : FEED.wait });
        if (busy) stir(); // some things follow their event by a moment, such as a DAG's counts
        busy = false;
      }
    } catch {
      [connected, seen] = [false, null];
      for (const watch of watches) watch.behind = true;
      report();
      await sleep(1000);
    }
  }
}
