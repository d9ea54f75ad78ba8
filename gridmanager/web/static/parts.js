// Pieces that several views are made of.

import { h, svg } from "./dom.js";
import { now, number, span, sum } from "./format.js";

/** A state, in the colour of one of the groups of jobs. */
export const badge = (text, tone) => h("span.badge", { "data-tone": tone }, text);

/** The manager's messages put commands in backquotes. */
export const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));
export const note = (text) => h("p.note", prose(text.replace(/^the /, "The ")));
export const assurance = (text) => h("p.note.good", prose(text));
export const problem = (text) => h("p.note.bad", { role: "alert" }, prose(text));
export const empty = (text) => h("p.empty", prose(text));

const BAR_ORDER = ["done", "failed", "removed", "running", "held", "idle"];

/** Counts by group, as shares of a whole. It is SVG because the page's policy allows no inline styles. */
export function bar(counts, whole = sum(Object.values(counts))) {
  const tones = BAR_ORDER.filter((tone) => counts[tone] > 0);
  // One failure among thousands must still be seen.
  const widths = tones.map((tone) => Math.max((100 * counts[tone]) / whole, 1));
  const scale = Math.min(100 / sum(widths), 1);
  const shares = tones.map((tone, index) => {
    const [x, width] = [sum(widths.slice(0, index)), widths[index]].map(
      (each) => `${(each * scale).toFixed(2)}%`,
    );
    return svg("rect", { x, width, height: "100%", "data-tone": tone });
  });
  return svg("svg.bar", { "aria-hidden": "true" }, shares);
}

export const tally = (counts) =>
  Object.entries(counts)
    .filter(([, count]) => count)
    .map(([name, count]) => h("span", `${number(count)} ${name}`));

/** A duration that goes on growing. */
export const ticking = (since) => h("span", { "data-since": since }, span(Math.floor(now() - since)));

setInterval(() => {
  for (const element of document.hidden ? [] : document.querySelectorAll("body:not(.stale) [data-since]")) {
    element.firstChild.data = span(Math.floor(now() - element.dataset.since));
  }
}, 1000);

/** Each column is `[heading, classes, row => content]`. A click on a row follows its `rowLink`. */
export function table(label, columns, rows, attributes) {
  const cell = (classes, content) => {
    const cut = classes.includes("cut") && typeof content === "string";
    return h("td", { class: classes || null, title: cut && content }, content);
  };
  return h(
    "table",
    { "aria-label": label },
    h(
      "thead",
      h(
        "tr",
        columns.map(([heading, classes]) => h("th", { class: classes || null }, heading)),
      ),
    ),
    h(
      "tbody",
      rows.map((row) =>
        h(
          "tr",
          attributes(row),
          columns.map(([, classes, of]) => cell(classes, of(row))),
        ),
      ),
    ),
  );
}

/** A table in a card. Each row is known by its field `key`. */
export function tableCard(label, columns, rows, key) {
  const attributes = (row) => ({ "data-id": row[key] });
  return h("div.card", table(label, columns, rows, attributes));
}

/** Tab stops at one row of a table, and the arrows reach the others. */
export const rowLink = (href, text, first) => h("a.row", { href, tabindex: first ? 0 : -1 }, text);

/** Links of which one is chosen. Each is `{href, chosen, content}`, and `key` goes to the next. */
export function choices(name, label, key, options) {
  const next = (options.findIndex((option) => option.chosen) + 1) % options.length;
  const link = ({ href, chosen, content }, index) =>
    h("a", { href, "aria-current": chosen && "true", "aria-keyshortcuts": index === next && key }, content);
  return h(`nav.${name}`, { "aria-label": label }, options.map(link));
}

/** The list at the side. Each entry is `{id, href, chosen, name, aside, counts, whole, caption}`. */
export function sideList(entries) {
  const place = entries.findIndex((entry) => entry.chosen);
  return entries.map(({ id, href, chosen, name, aside, counts, whole, caption }, index) => {
    const key = { [place - 1]: "[", [place + 1]: "]" }[index];
    return h(
      "a.entry",
      { href, "data-id": id, "aria-current": chosen && "true", "aria-keyshortcuts": key },
      h("span.line", h("span.name.cut", { title: name }, name), h("span.faint", aside)),
      counts && bar(counts, whole),
      caption && h("span.caption", caption),
    );
  });
}

export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)]),
  );

/**
 * A field for a parameter of the address. `changed` hears of its text when typing pauses, or only on Enter if
 * `onEnter`. Text that the address does not have is marked as not applied.
 */
export function field(attributes, changed, onEnter = false) {
  const input = h("input", { type: "search", spellcheck: "false", autocomplete: "off", ...attributes });
  let [timer, applied, told] = [undefined, "", null];
  const mark = () => input.classList.toggle("draft", onEnter && input.value.trim() !== applied);
  function tell(entered) {
    told = input.value.trim();
    if (input.isConnected) changed(told, entered);
  }
  input.addEventListener("input", () => {
    clearTimeout(timer);
    if (!onEnter || !input.value) timer = setTimeout(() => tell(false), 200);
    mark();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    clearTimeout(timer);
    tell(true);
  });
  /** The echo of its own typing is passed over, as more may have been typed since. */
  function follow(value = "") {
    if (value !== applied && value !== told) {
      clearTimeout(timer);
      input.value = value;
    }
    if (value !== applied) [applied, told] = [value, null];
    mark();
  }
  const element = h("label.field", input, h("span.faint", "Not applied until Enter"));
  return { element, follow };
}
