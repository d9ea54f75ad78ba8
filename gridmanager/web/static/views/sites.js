// Where jobs can run: sites, glide-ins and slots.

import { get, post } from "../api.js";
import { h, patch } from "../dom.js";
import { mebibytes, moment, number, plain, plural, span, sum } from "../format.js";
import { Watch } from "../live.js";
import { badge, bar, empty, field, note, problem, prose, showIn, tableCard } from "../parts.js";
import { address, amended } from "../route.js";

const MOST_ROWS = 200;
const WHOLE = 'SlotType == "Partitionable"';
const TONES = {
  done: ["ready"],
  running: ["running", "connecting", "busy"],
  held: ["set aside", "needs login", "unlinked", "draining", "drained", "owner"],
  failed: ["unreachable", "faulty"],
  removed: ["ending"],
};

const state = (name) => badge(name, Object.keys(TONES).find((tone) => TONES[tone].includes(name)) ?? "idle");
const count = (value) => (value ? number(value) : h("span.faint", "–"));

const SITES = [
  [
    "Site",
    "",
    ({ Name }) =>
      h("a.row", { href: address("jobs", { where: `AssignedSite == ${JSON.stringify(Name)}` }) }, Name),
  ],
  ["State", "", (site) => state(site.State)],
  ["Host", "mono", (site) => site.Host],
  ["System", "", (site) => site.BatchSystem],
  ["Batch jobs running", "number", (site) => count(site.RunningJobs)],
  ["Waiting", "number", (site) => count(site.IdleJobs)],
  ["Pool jobs running", "number", (site) => count(site.pooled)],
  ["Detail", "wide faint", (site) => prose(site.Reason)],
];

const GLIDEINS = [
  ["Glide-in", "", (one) => one.name],
  ["State", "", (one) => state(one.state)],
  ["Site", "", (one) => one.site],
  ["Size", "", size],
  ["Link", "", (one) => one.link],
  ["Batch job", "mono", (one) => one.batch_id],
  ["Asked for", "", (one) => `${moment(one.created)}${one.auto ? ", on demand" : ""}`],
  ["Jobs", "number", (one) => count(one.jobs)],
  ["Detail", "wide faint", (one) => one.detail?.toLowerCase() !== one.state && one.detail],
];

// A startd writes its own ad, so a value may be of any type.
const SLOTS = [
  ["Slot", "mono", (slot) => plain(slot.Name)],
  [
    "State",
    "",
    (slot) =>
      state(slot.State !== "Unclaimed" ? slot.State.toLowerCase() : slot.RunningJobs ? "busy" : "free"),
  ],
  ["Site", "", (slot) => plain(slot.Site)],
  ["Cores in use", "", (slot) => use(slot, "Cpus", number)],
  ["Memory in use", "", (slot) => use(slot, "Memory", mebibytes)],
  ["GPUs in use", "", (slot) => use(slot, "GPUs", number)],
  ["Jobs", "number", (slot) => count(slot.RunningJobs)],
  ["Time left", "number", (slot) => (typeof slot.TimeToLive === "number" ? span(slot.TimeToLive) : count(0))],
  ["", "wide", () => null],
];

export function sitesView(lifetime) {
  let where;
  const [sites, glideins, slots, total] = [h("section"), h("section"), h("div"), h("span.faint")];
  const constraint = field(
    {
      class: "mono",
      "aria-label": "Constraint",
      "aria-keyshortcuts": "c",
      placeholder: "Constraint, such as GPUs > 0",
    },
    (text) => location.assign(amended({ where: text })),
    true,
  );

  async function update(signal) {
    const ask = (text) => post("/v1/slots/query", { constraint: text }, signal);
    const [listed, pool, all] = await Promise.all([
      get("/v1/sites", signal),
      get("/v1/glideins", signal),
      ask(WHOLE),
    ]);
    for (const site of listed)
      site.pooled = sum(all.filter((s) => s.Site === site.Name).map((s) => s.RunningJobs));
    patch(sites, h("header", h("h2", "Sites")), listing("Sites", SITES, listed, "Name"));
    patch(
      glideins,
      h("header", h("h2", "Glide-ins"), h("span.faint", pool.auto && plan(pool.auto))),
      pool.notes.map(note),
      listing("Glide-ins", GLIDEINS, pool.glideins, "name") ??
        empty("None. `grid glidein start SITE` asks for one."),
    );
    const chosen = where ? (await ask(where)).filter((slot) => slot.SlotType === "Partitionable") : all;
    const [cores, free] = ["TotalCpus", "Cpus"].map((name) => sum(chosen.map((slot) => slot[name])));
    patch(total, cores > 0 && `${number(cores - free)} of ${plural(cores, "core")} in use`);
    const none = where
      ? "No slot matches."
      : "None. Slots come with glide-ins, and with jobs that run on this computer.";
    patch(slots, listing("Slots", SLOTS, chosen, "Name") ?? empty(none));
  }

  // Sites and glide-ins change with no event.
  const watch = new Watch(lifetime, update, (message) => patch(slots, problem(message)), { every: 3 });
  return {
    element: h(
      "div.sheet",
      sites,
      glideins,
      h("section", h("header", h("h2", "Slots"), total, constraint), slots),
    ),
    show(parameters) {
      showIn(constraint, (where = parameters.where));
      watch.refresh();
    },
  };
}

function listing(label, columns, rows, key) {
  if (!rows.length) return null;
  return [
    tableCard(label, columns, rows.slice(0, MOST_ROWS), key),
    rows.length > MOST_ROWS && empty(`These are the first ${MOST_ROWS} of ${number(rows.length)}.`),
  ];
}

function use(slot, name, show) {
  const [whole, used] = [slot[`Total${name}`], slot[`Total${name}`] - slot[name]];
  return whole ? h("span.meter", bar({ running: used }, whole), `${show(used)} of ${show(whole)}`) : count(0);
}

function size({ nodes, cpus, gpus, seconds }) {
  const cores = cpus && `${nodes > 1 ? `${nodes} × ` : ""}${plural(cpus, "core")}`;
  return [cores, gpus && plural(gpus, "GPU"), seconds && span(seconds)].filter(Boolean).join(", ");
}

function plan({ most, sites, core_hours: budget, committed }) {
  const spent =
    budget === null ? "" : `; ${number(committed, 1)} of ${number(budget, 1)} core-hours spent or reserved`;
  return `On demand, up to ${number(most)} at ${sites.join(", ")}${spent}`;
}
