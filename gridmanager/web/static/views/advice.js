// The steps that `grid why` advises, each as its command and a button.

import { followAdvice, toast } from "../actions.js";
import { h } from "../dom.js";
import { plural } from "../format.js";
import { address, amended, current } from "../route.js";

/** A DAG's view can show a job only as that of a node. */
const ofJob = (job, tab) =>
  current().view === "jobs" ? amended({ job, tab }) : address("jobs", { job, tab });

/** Where the page shows what these commands would print. */
const LINKS = {
  logs: (job) => ofJob(job, "stderr"),
  follow: (job) => ofJob(job, "stdout"),
  why: (job, node) => (node ? address("dags", { dag: job, node }) : ofJob(job, null)),
};

export const steps = (advice) => advice.filter(({ kind }) => kind !== "wait").map(step);

function step({ kind, when, command, jobs, label, about, runs }) {
  const button = (name, text) => h("button", { "data-do": name, "data-command": command }, text);
  return h(
    "div.advice",
    h("p", h("span.faint", `${when}${jobs > 1 ? `, for ${plural(jobs, "job")}` : ""}: `), h("code", command)),
    h(
      "div.toolbar",
      runs && button("advice", label),
      LINKS[kind] && h("a.button", { href: LINKS[kind](...about) }, label),
      button("copy", "Copy"),
    ),
  );
}

/** For `onClick`. `subject()` gives the job whose advice is shown. */
export const adviceHandlers = (subject) => ({
  advice: ({ dataset }, event) => followAdvice(subject(), dataset.command, event),
  copy: ({ dataset }) =>
    navigator.clipboard.writeText(dataset.command).then(
      () => toast("Copied."),
      () => toast("The browser does not allow copying. Select the command instead."),
    ),
});
