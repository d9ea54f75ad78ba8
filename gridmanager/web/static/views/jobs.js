// The main view: batches at the side, the chosen one's jobs, and one job in detail.

import { act, buttons } from "../actions.js";
import { post } from "../api.js";
import { h, onClick, patch } from "../dom.js";
import { capital, moment, number, plural, setClock, sum } from "../format.js";
import { Watch } from "../live.js";
import { assurance, badge, choices, field, note, problem, sideList, tally } from "../parts.js";
import { address, amended } from "../route.js";
import { causeList } from "./causes.js";
import { jobPanel } from "./job.js";
import { filterOf, jobList } from "./list.js";

const BATCHES = { first: 50, most: 1000 };

export function jobsView(lifetime) {
  let shown = {};
  let overview = null;
  let limit = BATCHES.first;

  const filter = (changes) => amended({ ...changes, after: null });
  const search = field(
    { "aria-label": "Search", "aria-keyshortcuts": "/", placeholder: "Search, or a job's id" },
    (q, entered) => location.replace(filter(entered && /^\d+\.\d+$/.test(q) ? { q, job: q } : { q })),
  );
  const constraint = field(
    {
      class: "mono",
      "aria-label": "Constraint",
      "aria-keyshortcuts": "c",
      placeholder: "Constraint, such as ExitCode != 0",
    },
    (where) => location.assign(filter({ where })),
    true,
  );
  const side = h("nav.side", { "aria-label": "Batches" });
  const [head, notes, states] = [h("header"), h("div.notes"), h("div")];
  const [causes, list, panel] = [causeList(lifetime), jobList(lifetime), jobPanel(lifetime)];
  const centre = h(
    "section.centre",
    head,
    h("div.remarks", notes, causes.element),
    h("div.toolbar", states, search.element, constraint.element),
    list.element,
  );

  const chosen = () => overview?.batches.find((batch) => String(batch.cluster) === shown.batch);
  const watch = new Watch(lifetime, update, (message) => patch(notes, problem(message)), { every: 10 });

  async function update(signal) {
    const first = !overview;
    overview = await post("/page/batches", { batch: Number(shown.batch) || null, limit }, signal);
    setClock(overview.now);
    draw();
    if (first) side.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function draw() {
    if (!overview) return;
    const { counts, verbs, offline } = overview;
    const all = {
      id: "all",
      name: "All batches",
      chosen: !shown.batch,
      href: filter({ batch: null, job: null, cause: null }),
    };
    const older =
      overview.more && limit < BATCHES.most && h("button.quiet", { "data-do": "older" }, "Older batches");
    patch(side, sideList([all, ...overview.batches.map(entry)]), older);
    patch(head, heading(chosen(), verbs));
    patch(notes, offline.lines.map(offline.safe ? assurance : note), overview.notes.map(note));
    causes.show(overview.causes, shown);
    const choice = (state, count) => ({
      href: filter({ state, cause: null }),
      chosen: (shown.state ?? null) === state,
      content: [state ? badge(capital(state), state) : "All", h("span.faint", number(count))],
    });
    const options = Object.entries(counts).map(([group, count]) => choice(group, count));
    patch(states, choices("chips", "States", "s", [choice(null, sum(Object.values(counts))), ...options]));
  }

  function entry({ cluster, name, size, counts, dag }) {
    return {
      id: cluster,
      href: filter({ batch: cluster, job: null, cause: null }),
      chosen: String(cluster) === shown.batch,
      name,
      aside: `${dag ? "DAG " : ""}#${cluster}`,
      counts,
      whole: size,
      caption: tally(counts),
    };
  }

  function heading(batch, verbs) {
    if (!batch) return h("h1", shown.batch ? `There is no batch ${shown.batch}` : "All batches");
    const size = plural(batch.size, batch.dag ? "node" : "job");
    const narrowed = shown.state || shown.cause || shown.q || shown.where;
    return [
      h("h1.cut", { title: batch.name }, batch.name),
      h("span.faint.cut", `Batch ${batch.cluster} · ${size} · submitted ${moment(batch.submitted)}`),
      batch.dag && h("a", { href: address("dags", { dag: batch.cluster }) }, "Graph"),
      h("a", { href: address("results", { batch: batch.cluster }) }, "Results"),
      h("div.buttons", buttons({ verbs, keys: false, suffix: narrowed ? " these" : " all" })),
    ];
  }

  onClick(head, { act: ({ dataset }, event) => act(dataset.verb, filterOf(shown), event) });
  onClick(side, {
    older() {
      limit = Math.min(limit * 4, BATCHES.most);
      watch.refresh();
    },
  });

  return {
    element: h("div.columns", side, centre, panel.element),
    show(parameters) {
      const moved = !overview || parameters.batch !== shown.batch;
      shown = parameters;
      search.follow(shown.q);
      constraint.follow(shown.where);
      if (moved) {
        overview = null;
        patch(notes);
        causes.show([], shown);
        patch(head, h("h1", "…")); // the old batch's buttons must not act on the new one
        watch.refresh();
      } else draw();
      list.show(shown);
      panel.show({ job: shown.job }, shown);
    },
  };
}
