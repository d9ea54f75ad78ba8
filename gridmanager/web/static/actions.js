// Holding, releasing and removing, with a question first where work could be lost.

import { post } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { capital, plural } from "./format.js";
import { refreshAll } from "./live.js";
import { prose } from "./parts.js";

const VERBS = {
  hold: {
    done: "held",
    key: "h",
    warning: "Jobs that are running are stopped, and start again when released.",
  },
  release: { done: "released", key: "r" },
  remove: {
    done: "removed",
    key: "d",
    warning: "Jobs that are running are stopped, and the files that they have made are lost.",
  },
};
const IDS_AT_ONCE = 2000;

/** The three buttons. With `counts` by group, those that would do nothing are disabled. */
export function buttons({ counts, keys = true, suffix = "" } = {}) {
  const active = counts?.running || counts?.idle;
  const useful = { hold: active, release: counts?.held, remove: active || counts?.held };
  return Object.entries(VERBS).map(([verb, { key }]) => {
    const attributes = { "data-do": "act", "data-verb": verb, "aria-keyshortcuts": keys && key };
    return h("button", { ...attributes, disabled: Boolean(counts) && !useful[verb] }, capital(verb) + suffix);
  });
}

/** `ids` are of jobs or batches, and `what` says which in words. It is true if the manager was asked. */
export async function act(verb, ids, what, { single = false } = {}) {
  const { done, warning } = VERBS[verb];
  const risky = warning && !(single && verb === "hold");
  // To the API, no ids at all means every job.
  if (!ids.length || (risky && !(await agreed(verb, `${capital(verb)} ${what}?`, warning)))) return false;
  const notes = new Set();
  let changed = 0;
  try {
    for (let start = 0; start < ids.length; start += IDS_AT_ONCE) {
      if (start) toast(`${plural(changed, "job")} ${done} so far. Keep this page open.`);
      const some = ids.slice(start, start + IDS_AT_ONCE);
      const reply = await post(`/v1/jobs/${verb}`, { ids: some, reason: `${done} from the web page` });
      changed += reply.changed;
      for (const note of reply.notes) notes.add(note);
    }
  } catch (error) {
    notes.add(error.message);
  }
  toast([`${plural(changed, "job")} ${done}.`, ...notes].join(" "));
  refreshAll();
  return true;
}

function agreed(verb, question, consequence) {
  const dialog = byId("confirm");
  patch(byId("question"), question);
  patch(byId("consequence"), consequence);
  patch(byId("agree"), capital(verb));
  byId("agree").className = verb === "remove" ? "danger" : "primary";
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

let fading;

export function toast(text) {
  patch(byId("toast"), h("p", prose(text)));
  clearTimeout(fading);
  fading = setTimeout(() => patch(byId("toast")), 4000 + 50 * text.length);
}
