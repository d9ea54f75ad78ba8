// Where jobs can run: sites, glide-ins and slots, and the software and outputs that are at the sites.

import { post } from "../api.js";
import { h, patch } from "../dom.js";
import { mebibytes, moment, number, plain, plural, setClock, span, sum } from "../format.js";
import { Watch } from "../live.js";
import { badge, bar, empty, field, note, problem, prose, tableCard } from "../parts.js";
import { address, amended } from "../route.js";

const MOST_ROWS = 200;
const TONES = {
  done: ["ready", "unclaimed"],
  running: ["running", "connecting", "claimed", "building"],
  held: ["set aside", "needs login", "unlinked", "draining", "drained", "owner"],
  failed: ["unreachable", "faulty", "failed"],
  removed: ["ending"],
};

const state = (name) => badge(name, Object.keys(TONES).find((tone) => TONES[tone].includes(name)) ?? "idle");
const count = (value) => (value ? number(value) : h("span.faint", "–"));

const job = (id) => id && h("a", { href: address("jobs", { job: id }) }, id);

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
  ["Batch jobs running", "number", (site) => count(site.BatchJobsRunning)],
  ["Waiting", "number", (site) => count(site.BatchJobsIdle)],
  ["Pool jobs running", "number", (site) => count(site.PoolJobsRunning)],
  ["Stored", "", (site) => site.stored || count(0)],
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
  ["State", "", (slot) => state(slot.State.toLowerCase())],
  ["Site", "", (slot) => plain(slot.Site)],
  ["Cores in use", "", (slot) => use(slot, "Cpus", number)],
  ["Memory in use", "", (slot) => use(slot, "Memory", mebibytes)],
  ["GPUs in use", "", (slot) => use(slot, "GPUs", number)],
  ["Jobs", "number", (slot) => (slot.JobId ? job(slot.JobId) : count(slot.RunningJobs))],
  ["Time left", "number", (slot) => (typeof slot.TimeToLive === "number" ? span(slot.TimeToLive) : count(0))],
  ["", "wide", () => null],
];

const BUILDS = [
  ["Software", "mono", (build) => h("span", { title: build.file }, build.file.split("/").at(-1))],
  ["State", "", (build) => state(build.state)],
  ["Site", "", (build) => build.site],
  ["Log", "", (build) => job(build.job)],
  ["Detail", "wide faint", (build) => prose(build.detail)],
];

const KEPT = [
  ["Jobs", "", ({ batch, jobs }) => h("a.row", { href: address("jobs", { batch }) }, jobs)],
  ["Files", "wide", ({ what }) => what],
  ["To bring them home", "mono", ({ command }) => command],
];

export function sitesView(lifetime) {
  let where;
  const [above, below, slots, total] = [h("div"), h("div"), h("div"), h("span.faint")];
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
    const told = await post("/page/places", { constraint: where }, signal);
    setClock(told.now);
    patch(
      above,
      section("Sites", listing("Sites", SITES, told.sites, "Name")),
      section(
        ["Glide-ins", told.auto && plan(told.auto)],
        told.notes.map(note),
        listing("Glide-ins", GLIDEINS, told.glideins, "name") ??
          empty("None. `grid glidein start SITE` asks for one."),
      ),
    );
    const whole = told.slots.filter((slot) => !slot.JobId);
    const [cores, free] = ["TotalCpus", "Cpus"].map((name) => sum(whole.map((slot) => slot[name])));
    patch(total, cores > 0 && `${number(cores - free)} of ${plural(cores, "core")} in use`);
    patch(
      slots,
      told.unlinked ? note(told.unlinked) : null,
      told.refusal
        ? problem(told.refusal)
        : (listing("Slots", SLOTS, told.slots, "Name") ?? empty(told.no_slots)),
    );
    patch(
      below,
      told.builds.length > 0 && section("Software", listing("Software", BUILDS, told.builds, "id")),
      told.kept.length > 0 && section("Outputs kept at sites", listing("Kept", KEPT, told.kept, "batch")),
    );
  }

  // Sites and glide-ins change with no event.
  const watch = new Watch(lifetime, update, (message) => patch(slots, problem(message)), { every: 3 });
  return {
    element: h(
      "div.sheet",
      above,
      h("section", h("header", h("h2", "Slots"), total, constraint.element), slots),
      below,
    ),
    show(parameters) {
      constraint.follow((where = parameters.where));
      watch.refresh();
    },
  };
}

function section(heading, ...content) {
  const [title, aside] = [heading].flat();
  return h("section", h("header", h("h2", title), h("span.faint", aside)), content);
}

function listing(label, columns, rows, key) {
  if (!rows.length) return null;
  return [
    tableCard(label, columns, rows.slice(0, MOST_ROWS), key),
    rows.length > MOST_ROWS && empty(`These are the first ${MOST_ROWS} of ${number(rows.length)}.`),
  ];
}

function use(slot, name, show) {
  const whole = slot[`Total${name}`];
  const used = slot.JobId ? slot[name] : whole - slot[name]; // a job's slot has what it uses, not what is free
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
