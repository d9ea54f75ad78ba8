// Changing jobs. The manager says what an action would touch, the user agrees, and it says what it did.

import { post } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { capital } from "./format.js";
import { refreshAll, sleep } from "./live.js";
import { prose } from "./parts.js";

const KEYS = { hold: "h", release: "r", remove: "d" };
/** Seconds. The manager answers within two, even if the action goes on. */
const PATIENCE = 8;

/** The three buttons. Those that are not among `verbs`, if that is given, are disabled. */
export const buttons = ({ verbs, keys = true, suffix = "" } = {}) =>
  Object.entries(KEYS).map(([verb, key]) => {
    const attributes = { "data-do": "act", "data-verb": verb, "aria-keyshortcuts": keys && key };
    return h("button", { ...attributes, disabled: verbs && !verbs.includes(verb) }, capital(verb) + suffix);
  });

/** `choice` has the `ids` of jobs, or filters. It is true if the order was given. */
export const act = (verb, choice, event) => carryOut("verb", { ...choice, verb }, event);

/** `subject` names the job for which the manager advised this command. */
export const followAdvice = (subject, command, event) => carryOut("advice", { ...subject, command }, event);

let busy = false;

async function carryOut(kind, wish, event) {
  if (busy || event.detail > 1) return false; // the second click of two
  busy = true;
  const slow = setTimeout(() => toast("Asking the manager…", true), 500);
  try {
    const proposal = await post(`/page/proposals/${kind}`, wish).finally(() => clearTimeout(slow));
    toast(proposal.key ? "" : proposal.question);
    if (!proposal.key || (proposal.asks && !(await agreed(proposal)))) return false;
    toast("Working…", true);
    toast(await outcome(proposal.key));
    return true;
  } catch (error) {
    toast(`${error.message.replace(/\.$/, "")}. Nothing was changed.`);
    return false;
  } finally {
    busy = false;
    refreshAll();
  }
}

/** The order is sent once. After that the page only asks what came of it, for as long as it takes. */
async function outcome(key) {
  for (let path = "/page/actions"; ; path = "/page/outcomes") {
    try {
      const { text } = await post(path, { key }, undefined, PATIENCE);
      if (text !== null) return text;
    } catch (error) {
      if (error.status !== 0) return error.message;
      toast("The manager does not answer, so it is not known yet whether this was done.", true);
      await sleep(1000);
    }
  }
}

function agreed({ question, details, button }) {
  const dialog = byId("confirm");
  patch(byId("question"), question);
  patch(
    byId("consequence"),
    details.map((text) => h("p", prose(text))),
  );
  patch(byId("agree"), button);
  byId("agree").className = button === "Remove" ? "danger" : "primary";
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

let fading;

export function toast(text, stays = false) {
  patch(byId("toast"), text ? h("p", prose(text)) : null);
  clearTimeout(fading);
  if (!stays) fading = setTimeout(() => patch(byId("toast")), 5000 + 50 * text.length);
}
