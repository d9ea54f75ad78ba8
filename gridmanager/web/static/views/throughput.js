// How much work was done, over time and by site.

import { post } from "../api.js";
import { h, patch } from "../dom.js";
import { number, setClock, span, sum } from "../format.js";
import { Watch } from "../live.js";
import { badge, choices, empty, problem, tableCard } from "../parts.js";
import { amended } from "../route.js";
import { chart } from "./chart.js";

const SPANS = { "10m": 600, "1h": 3600, "6h": 21_600, "24h": 86_400, "7d": 604_800 };
const STEP_NAMES = { 10: "10 seconds", 60: "minute", 300: "5 minutes", 1200: "20 minutes", 7200: "2 hours" };
const ENDINGS = [
  { key: "completed", name: "Done", tone: "done" },
  { key: "failed", name: "Failed", tone: "failed" },
  { key: "retried", name: "Retried", tone: "idle" },
  { key: "evicted", name: "Evicted", tone: "held" },
  { key: "removed", name: "Removed", tone: "removed" },
];
const RUNNING = [{ key: "running", name: "Running", tone: "running" }];

const exits = (counts) => sum([counts.completed, counts.failed, counts.retried]);
const FIGURES = [
  ...ENDINGS.map(({ key, name }) => [name, (counts) => number(counts[key] ?? 0)]),
  ["Mean run time", (counts) => (exits(counts) ? span(counts.run_ms / exits(counts) / 1000) : "–")],
  ["Total run time", (counts) => span((counts.busy_ms ?? 0) / 1000)],
];

export function throughputView(lifetime) {
  let [chosen, report] = ["1h", null];
  const [head, body] = [h("header"), h("div.stack")];
  const watch = new Watch(lifetime, update, (message) => patch(body, problem(message)), { every: 10 });

  async function update(signal) {
    report = await post("/page/throughput", { span: SPANS[chosen] }, signal);
    setClock(report.now);
    draw();
  }

  function draw() {
    if (!report) return;
    const { step, steps, now } = report;
    for (const each of steps)
      each.running = (each.busy_ms ?? 0) / 1000 / Math.max(Math.min(step, now - each.time), 1);
    const sites = Object.entries(report.sites).map(([name, counts]) => ({ name, ...counts }));
    sites.sort((one, other) => one.name.localeCompare(other.name));
    const keys = [...ENDINGS.map(({ key }) => key), "run_ms", "busy_ms"];
    const total = Object.fromEntries(keys.map((key) => [key, sum(sites.map((site) => site[key]))]));
    const picture = (title, series) =>
      h(
        "figure.card",
        h(
          "figcaption",
          h("h3", title),
          series.length > 1 && series.map(({ name, tone }) => badge(name, tone)),
        ),
        chart(title, steps, step, series, body.clientWidth - 2),
      );
    const columns = [
      ["Site", "wide", (site) => site.name],
      ...FIGURES.map(([name, of]) => [name, "number", of]),
    ];
    patch(
      body,
      h(
        "div.figures",
        FIGURES.map(([name, of]) => h("div.card", h("span.faint", name), h("strong", of(total)))),
      ),
      picture(`Runs that ended, per ${STEP_NAMES[step]}`, ENDINGS),
      picture("Jobs running, on average", RUNNING),
      sites.length ? tableCard("By site", columns, sites, "name") : empty("Nothing ran in this time."),
    );
  }

  addEventListener("resize", draw, { signal: lifetime });
  return {
    element: h("div.sheet", h("section", head, body)),
    show(parameters) {
      chosen = Object.hasOwn(SPANS, parameters.span) ? parameters.span : "1h";
      const options = Object.keys(SPANS).map((name) => ({
        href: amended({ span: name }),
        chosen: name === chosen,
        content: name,
      }));
      patch(head, h("h2", "Throughput"), choices("chips", "Span", "s", options));
      watch.refresh();
    },
  };
}
