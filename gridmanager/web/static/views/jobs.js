// The main view: batches at the side, the chosen one's jobs, and one job in detail.

import { act, buttons } from "../actions.js";
import { post } from "../api.js";
import { h, onClick, patch } from "../dom.js";
import { GROUPS, capital, grouped, moment, number, plural, setClock, sum } from "../format.js";
import { Watch } from "../live.js";
import { assurance, badge, choices, field, note, problem, prose, showIn, sideList, tally } from "../parts.js";
import { address, amended } from "../route.js";
import { jobPanel } from "./job.js";
import { jobList } from "./list.js";

const BATCHES = { first: 50, most: 1000 };
const MOST_CAUSES = 3;
/** The manager finds causes among no more jobs than this. */
const MOST_EXAMINED = 5000;

export function jobsView(lifetime) {
  let shown = {};
  let overview = null;
  let causes = { key: null, groups: [] };
  let limit = BATCHES.first;

  const filter = (changes) => amended({ ...changes, after: null });
  const search = field(
    { "aria-label": "Search", "aria-keyshortcuts": "/", placeholder: "Search, or a job's id" },
    (q, entered) => location.replace(filter(entered && /^\d+\.\d+$/.test(q) ? { q, job: q } : { q })),
  );
  const constraint = field(
    {
      "aria-label": "Constraint",
      "aria-keyshortcuts": "c",
      placeholder: "Constraint, such as ExitCode != 0",
    },
    (where) => location.assign(filter({ where })),
    true,
  );
  constraint.classList.add("mono");
  const side = h("nav.side", { "aria-label": "Batches" });
  const [head, remarks, states] = [h("header"), h("div.remarks"), h("div")];
  const [list, panel] = [jobList(lifetime), jobPanel(lifetime)];
  const centre = h(
    "section.centre",
    head,
    remarks,
    h("div.toolbar", states, search, constraint),
    list.element,
  );

  const chosen = () => overview?.batches.find((batch) => String(batch.cluster) === shown.batch);
  const watch = new Watch(lifetime, update, (message) => patch(remarks, problem(message)), { every: 10 });

  async function update(signal) {
    overview = await post("/page/batches", { batch: Number(shown.batch) || null, limit }, signal);
    setClock(overview.now);
    draw();
    // Causes are found by reading jobs, so they are asked for only when the number in trouble has changed.
    const { failed, held } = grouped(overview.counts);
    const key = `${shown.batch} ${failed} ${held}`;
    if (key === causes.key) return;
    const question = { ids: shown.batch ? [shown.batch] : [] };
    causes = {
      key,
      groups: failed || held ? (await post("/v1/batches/query", question, signal)).causes : [],
    };
    draw();
  }

  function draw() {
    if (!overview) return;
    const counts = grouped(overview.counts);
    const all = {
      id: "all",
      name: "All batches",
      chosen: !shown.batch,
      href: filter({ batch: null, job: null }),
    };
    const older =
      overview.more && limit < BATCHES.most && h("button.quiet", { "data-do": "older" }, "Older batches");
    patch(side, sideList([all, ...overview.batches.map(entry)]), older);
    patch(head, heading(chosen(), counts));
    const partial = sum(causes.groups.map(({ count }) => count)) >= MOST_EXAMINED;
    patch(
      remarks,
      overview.notes.map(note),
      overview.offline.lines.map(overview.offline.safe ? assurance : note),
      causes.groups.slice(0, MOST_CAUSES).map((each) => cause(each, partial)),
    );
    const choice = (state, count) => ({
      href: filter({ state }),
      chosen: (shown.state ?? null) === state,
      content: [state ? badge(capital(state), state) : "All", h("span.faint", number(count))],
    });
    const options = Object.keys(GROUPS).map((group) => choice(group, counts[group]));
    patch(states, choices("chips", "States", "s", [choice(null, sum(Object.values(counts))), ...options]));
  }

  function entry({ cluster, name, size, counts, dag }) {
    const groups = grouped(counts);
    const place = {
      id: cluster,
      href: filter({ batch: cluster, job: null }),
      chosen: String(cluster) === shown.batch,
    };
    return {
      ...place,
      name,
      aside: `${dag ? "DAG " : ""}#${cluster}`,
      counts: groups,
      whole: size,
      caption: tally(groups),
    };
  }

  function heading(batch, counts) {
    if (!batch) return h("h1", shown.batch ? `There is no batch ${shown.batch}` : "All batches");
    const size = plural(batch.size, batch.dag ? "node" : "job");
    return [
      h("h1.cut", { title: batch.name }, batch.name),
      h("span.faint.cut", `Batch ${batch.cluster} · ${size} · submitted ${moment(batch.submitted)}`),
      batch.dag && h("a", { href: address("dags", { dag: batch.cluster }) }, "Graph"),
      h("div.buttons", buttons({ counts, keys: false, suffix: " all" })),
    ];
  }

  function cause({ state, count, cause: text, jobs }, partial) {
    const examples = jobs.slice(0, 3).map((job) => h("a", { href: amended({ job }) }, job));
    const label = badge(`${number(count)}${partial ? "+" : ""} ${state}`, state);
    return h("p.cause", label, h("span.cut", { title: text }, prose(text)), examples);
  }

  onClick(head, {
    act: ({ dataset }) => act(dataset.verb, [shown.batch], `every job of batch ${shown.batch}`),
  });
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
      showIn(search, shown.q);
      showIn(constraint, shown.where);
      if (moved) {
        causes = { key: null, groups: [] };
        patch(head, h("h1", "…")); // the old batch's buttons must not act on the new one
        watch.refresh();
      } else draw();
      list.show(shown);
      panel.show(shown);
    },
  };
}
