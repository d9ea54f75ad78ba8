// A study: its table of parameters and results, and a plot of one column against another.

import { postLines } from "../api.js";
import { h, onClick, patch } from "../dom.js";
import { capital, number, plural } from "../format.js";
import { Watch } from "../live.js";
import { badge, empty, field, note, problem } from "../parts.js";
import { address, amended } from "../route.js";
import { figure, scatter } from "./scatter.js";

const PAGE = 100;
/** A larger study is plotted in part, and is read again only on request. */
const MOST_LIVE = 3000;
/** Seconds to wait for a table, for which the manager may read a file of each job. */
const PATIENCE = 120;
const TONES = ["running", "held", "done", "failed", "removed", "idle"];
const inOrder = new Intl.Collator("en", { numeric: true }).compare;

const cellOf = (row, { group, field }) => (Object.hasOwn(row[group], field) ? row[group][field] : null);
const isBlank = (cell) => cell === null || cell === "";
const textOf = (cell) => (typeof cell === "number" ? figure(cell) : String(cell ?? ""));
const numberOf = (cell) => (isBlank(cell) || typeof cell === "boolean" ? NaN : Number(cell));
const jobAddress = ({ job: { job } }) => address("jobs", { batch: job.split(".")[0], job });

export function studyView(lifetime) {
  let [shown, study] = [{}, null];
  const ask = (name, label, placeholder, more) =>
    field(
      { "aria-label": label, placeholder, ...more },
      (text) => location.assign(amended({ [name]: text, page: null })),
      true,
    );
  const fields = {
    batch: ask("batch", "Batch", "Batch, or its name"),
    from: ask("from", "Result file", "Result file, such as result.json", { "aria-keyshortcuts": "/" }),
    where: ask("where", "Constraint", "Constraint, such as alpha > 1", { "aria-keyshortcuts": "c" }),
  };
  const [head, body] = [h("header"), h("div.stack")];
  const watch = new Watch(lifetime, update, (message) => {
    study = null;
    draw(problem(message));
  });

  async function update(signal) {
    if (!shown.batch) return Infinity;
    const question = { ids: [shown.batch], file: shown.from, constraint: shown.where };
    const rows = await postLines("/v1/results/query", question, signal, PATIENCE);
    study = { ...rows.pop(), rows };
    watch.events = rows.length <= MOST_LIVE;
    draw();
    return watch.events ? undefined : Infinity;
  }

  const column = (name) => study.columns.find((each) => each.name === name);

  function draw(instead) {
    const isLarge = study?.rows.length > MOST_LIVE;
    patch(
      head,
      h("h2.cut", shown.batch ? `Results of batch ${shown.batch}` : "Results"),
      study && h("span.faint", plural(study.rows.length, "job")),
      isLarge && h("div.buttons", h("button", { "data-do": "refresh" }, "Read again")),
    );
    if (!study) return patch(body, instead);
    const offers = study.files.map((from) => h("a", { href: amended({ from }) }, from));
    return patch(
      body,
      study.notes.map((text) => note(capital(text))),
      offers.length > 0 && h("p.offers", h("span.faint", "Add the results in"), offers),
      study.rows.length ? [plot(), sheet()] : empty("No jobs match."),
    );
  }

  /** By default, the first result against the first parameter that varies. */
  function plot() {
    const { rows, columns } = study;
    const varies = (each) => rows.some((row) => cellOf(row, each) !== cellOf(rows[0], each));
    const first = (group, test) => columns.find((each) => each.group === group && test(each));
    const x = column(shown.x) ?? first("parameters", varies) ?? columns[0];
    const y =
      column(shown.y) ?? first("results", (c) => c.numeric) ?? first("job", (c) => c.field === "seconds");
    const by = column(shown.by) ?? (shown.by ? null : first("job", (each) => each.field === "code"));
    const [across, up] = [reader(x, shown.logx), reader(y, shown.logy)];
    const placed = rows.filter((row) => across(row) !== null && up(row) !== null);
    const drawn = placed.filter((_, index) => index % Math.ceil(placed.length / MOST_LIVE) === 0);
    const kinds = by ? [...new Set(drawn.map((row) => textOf(cellOf(row, by))))].sort(inOrder) : [];
    const tone = (kind) => TONES[Math.min(Math.max(kinds.indexOf(kind), 0), TONES.length - 1)];
    const points = drawn.map((row) => ({
      x: across(row),
      y: up(row),
      tone: tone(by && textOf(cellOf(row, by))),
      href: jobAddress(row),
      tip: [row.job.job, ...[x, y].map((each) => `${each.name}: ${textOf(cellOf(row, each))}`)].join("\n"),
    }));
    const named = kinds.length > TONES.length ? [...kinds.slice(0, TONES.length - 1), "others"] : kinds;
    const axes = { x: { name: x.name, isLog: shown.logx }, y: { name: y.name, isLog: shown.logy } };
    return h(
      "figure.card",
      h(
        "figcaption",
        h("div", menu("y", "Plot", y), scaling("logy")),
        h("div", menu("x", "Against", x), scaling("logx")),
        menu("by", "Colour", by),
      ),
      points.length ? scatter(points, axes, body.clientWidth - 2) : empty("No job has both values."),
      h(
        "p.legend",
        named.map((kind, index) => badge(kind || "none", TONES[index])),
        points.length < rows.length &&
          h("span.faint", `${number(points.length)} of ${plural(rows.length, "job")} shown`),
      ),
    );
  }

  /** Gives a row's value for an axis, or null. A column is taken as numbers if most of its cells are. */
  function reader(each, isLog) {
    const cells = study.rows.map((row) => cellOf(row, each)).filter((cell) => !isBlank(cell));
    const isId = each === study.columns[0];
    if (isId || 2 * cells.filter((cell) => Number.isFinite(numberOf(cell))).length <= cells.length)
      return (row) => (isBlank(cellOf(row, each)) ? null : String(cellOf(row, each)));
    return (row) => {
      const value = numberOf(cellOf(row, each));
      return Number.isFinite(value) && (value > 0 || !isLog) ? value : null;
    };
  }

  function menu(name, label, chosen) {
    const option = (each) => h("option", { value: each.name, selected: each === chosen }, each.name);
    const none = name === "by" && h("option", { value: " ", selected: !chosen }, "none");
    const options = [none, study.columns.map(option)];
    // A new id makes a new element, since one that was changed by hand ignores `selected`.
    const attributes = { name, "aria-label": label, "data-id": `${name} ${chosen?.name}` };
    return h("label", h("span.faint", label), h("select", attributes, options));
  }

  const scaling = (name) =>
    h(
      "nav.chips",
      h(
        "a",
        { href: amended({ [name]: shown[name] ? null : 1 }), "aria-current": shown[name] && "true" },
        "Log",
      ),
    );

  function sheet() {
    const [by, sign] = [column(shown.sort), shown.down ? -1 : 1];
    const rows = by ? sorted(by, sign) : study.rows;
    const pages = Math.ceil(rows.length / PAGE);
    const page = Math.min(Math.max(Math.floor(shown.page) || 1, 1), pages);
    const heading = (each) => {
      const href = amended({ sort: each.name, down: each === by && !shown.down ? 1 : null, page: null });
      const order = each === by && (shown.down ? "descending" : "ascending");
      return h("th", { class: each.numeric && "number", "aria-sort": order }, h("a", { href }, each.name));
    };
    const cell = (row, each) => {
      const text = textOf(cellOf(row, each));
      if (each === study.columns[0]) return h("td.id", h("a", { href: jobAddress(row) }, text));
      if (each.group === "job" && each.field === "outcome") return h("td", badge(text, row.job.group));
      return h("td.cut", { class: each.numeric && "number", title: text.length > 30 && text }, text);
    };
    const line = (row) =>
      h(
        "tr",
        { "data-id": row.job.job },
        study.columns.map((each) => cell(row, each)),
      );
    const turn = (to, text, key) =>
      to >= 1 && to <= pages && h("a", { href: amended({ page: to }), "aria-keyshortcuts": key }, text);
    return [
      h(
        "div.card",
        h(
          "table",
          { "aria-label": "Results" },
          h("thead", h("tr", study.columns.map(heading))),
          h("tbody", rows.slice((page - 1) * PAGE, page * PAGE).map(line)),
        ),
      ),
      pages > 1 &&
        h(
          "p.offers",
          h("span.faint", `Page ${number(page)} of ${number(pages)}`),
          turn(page - 1, "Previous", "p"),
          turn(page + 1, "Next", "n"),
        ),
    ];
  }

  /** Cells with no value come last either way. */
  function sorted(by, sign) {
    const value = reader(by);
    const order = (a, b) => (typeof a === "number" ? a - b : inOrder(a, b));
    return study.rows
      .map((row) => [value(row), row])
      .sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : sign * order(a, b)))
      .map(([, row]) => row);
  }

  body.addEventListener("change", ({ target: { name, value } }) => {
    addEventListener("hashchange", () => body.querySelector(`select[name=${name}]`)?.focus(), { once: true });
    location.assign(amended({ [name]: value }));
  });
  onClick(head, { refresh: () => watch.refresh() });
  addEventListener("resize", () => study && draw(), { signal: lifetime });

  return {
    element: h(
      "div.sheet.study",
      h(
        "section",
        head,
        h(
          "div.toolbar",
          Object.values(fields).map((each) => each.element),
        ),
        body,
      ),
    ),
    show(parameters) {
      const isOther = !study || Object.keys(fields).some((name) => parameters[name] !== shown[name]);
      shown = parameters;
      for (const [name, input] of Object.entries(fields)) input.follow(shown[name]);
      if (isOther) study = null;
      draw(empty(shown.batch ? "Reading…" : "Name a batch to see its parameters and results."));
      if (isOther) watch.refresh();
    },
  };
}
