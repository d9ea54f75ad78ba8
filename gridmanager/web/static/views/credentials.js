// How long proxies and tokens last, and what needs them.

import { get } from "../api.js";
import { h, patch } from "../dom.js";
import { moment, now, number, setClock, span } from "../format.js";
import { Watch } from "../live.js";
import { badge, bar, empty, note, problem, tableCard } from "../parts.js";
import { address } from "../route.js";

const MOST_BATCHES = 8;
const TONES = { valid: "done", "ends soon": "held", expired: "failed", unusable: "failed" };

const COLUMNS = [
  ["Kind", "", (file) => file.kind],
  ["State", "", (file) => badge(file.state, tone(file))],
  ["Time left", "", life],
  ["Expires", "", (file) => file.expires && moment(file.expires)],
  ["Renewal", "", (file) => file.renewal],
  ["Used by", "", users],
  ["File", "wide", identity],
];

export function credentialsView(lifetime) {
  const body = h("div");
  const watch = new Watch(lifetime, update, (message) => patch(body, problem(message)), {
    every: 5,
    events: false,
  });

  async function update(signal) {
    const report = await get("/page/credentials", signal);
    const { files } = report;
    setClock(report.now);
    files.sort((one, other) => end(one) - end(other));
    patch(
      body,
      files.filter((file) => file.warning).map((file) => note(file.warning)),
      files.length
        ? tableCard("Credentials", COLUMNS, files, "path")
        : empty("No job or site uses a proxy or token. `grid proxy init` and `grid token init` make them."),
    );
  }

  return {
    element: h("div.sheet", h("section", h("header", h("h2", "Credentials")), body)),
    show: () => watch.refresh(),
  };
}

const end = (file) => (file.problem ? 0 : (file.expires ?? Number.MAX_VALUE));

/** One that has run out is no trouble if its next use renews it. */
const tone = ({ state, warning }) => (state === "valid" || warning ? TONES[state] : null) ?? "idle";

function life(file) {
  if (!file.expires) return null;
  const left = Math.max(file.expires - now(), 0);
  return h(
    "span.meter",
    bar({ [tone(file)]: left }, Math.max(file.expires - file.issued, left)),
    span(left),
  );
}

function users({ batches, sites, usual }) {
  const links = batches
    .slice(0, MOST_BATCHES)
    .map((batch) => h("a", { href: address("jobs", { batch }) }, `batch ${batch}`));
  const more = batches.length > MOST_BATCHES ? [`${number(batches.length - MOST_BATCHES)} more`] : [];
  const all = [...sites, ...links, ...more];
  return all.length
    ? all.map((each, index) => [index > 0 && ", ", each])
    : h("span.faint", usual && "the default");
}

function identity({ path, subject, organisation, problem: trouble }) {
  const detail = trouble || [subject, organisation].filter(Boolean).join(" · ");
  return [h("span.mono", path), detail && h("p.faint", detail)];
}
