// The table of jobs: one page of those that pass the filters, and a selection among them.

import { act, buttons, toast } from "../actions.js";
import { post } from "../api.js";
import { h, onClick, patch } from "../dom.js";
import { number, plural, span } from "../format.js";
import { Watch } from "../live.js";
import { badge, empty, problem, rowLink, table, ticking } from "../parts.js";
import { amended } from "../route.js";

const PAGE = 100;
const MOST_AT_ONCE = 1000;
/** A command of so many characters fits its column even beside an open job. */
const SHORT = 20;
const FILTERS = ["batch", "state", "cause", "q", "where"];

/** The address's filters, as the manager takes them. */
export const filterOf = ({ batch, state: group, cause, q: search, where: constraint }) => ({
  batch: Number(batch) || null,
  group,
  cause,
  search,
  constraint,
});

export function jobList(lifetime) {
  let shown = {};
  let rows = null;
  let more = false;
  let progress = "";
  let selected = new Set();
  let selecting = null;
  /** Where each page that was left by Next began, by where the next one begins. */
  const earlier = new Map();

  const [body, foot] = [h("div.scroll.jobs"), h("footer")];
  const watch = new Watch(lifetime, update, (message) => {
    [rows, more, progress, body.ariaBusy] = [null, false, "", "false"];
    draw();
    patch(body, problem(message));
  });

  /** The manager searches a little at a time, and `told` hears of each piece. */
  async function find(question, most, signal, told) {
    const filters = { ...filterOf(shown), ...question };
    const found = [];
    let [after, examined] = [question.after, 0];
    for (;;) {
      const limit = Math.min(most - found.length, MOST_AT_ONCE);
      const piece = await post("/page/jobs", { ...filters, after, limit }, signal);
      found.push(...piece.jobs);
      [after, examined] = [piece.next, examined + piece.examined];
      if (!after || found.length >= most) return found;
      told(found, examined);
    }
  }

  async function update(signal) {
    const first = body.ariaBusy === "true";
    const found = await find({ after: shown.after }, PAGE + 1, signal, (some, examined) => {
      if (!first) return;
      [rows, progress] = [some.slice(), `Searching, ${number(examined)} jobs so far`];
      draw();
    });
    if (!found.length && shown.after) return location.replace(amended({ after: earlier.get(shown.after) }));
    [rows, more, progress] = [found.slice(0, PAGE), found.length > PAGE, ""];
    body.ariaBusy = "false";
    draw();
  }

  function draw() {
    const filtered = FILTERS.some((name) => shown[name]);
    const nothing = filtered ? "No jobs match." : "There are no jobs yet. `grid submit FILE` queues some.";
    const attributes = ({ id }) => ({ "data-id": id, "aria-current": id === shown.job && "true" });
    if (rows)
      patch(body, rows.length ? table("Jobs", columns(), rows, attributes) : !progress && empty(nothing));
    patch(foot, h("div.toolbar", selection()), h("div.buttons", pages()));
  }

  function columns() {
    const box = (label, checked, attributes) =>
      h("label", h("input", { type: "checkbox", "aria-label": label, checked, ...attributes }));
    const all = box(
      "Select this page",
      rows.every(({ id }) => selected.has(id)),
      { "data-do": "page" },
    );
    const runTime = ({ since, seconds }) => (since ? ticking(since) : seconds !== null && span(seconds));
    const brief = abridger(rows.map(({ command }) => command));
    const isStudy = rows.every(({ parameters }) => parameters);
    return [
      [
        all,
        "tick",
        ({ id }) => box(`Select ${id}`, selected.has(id), { "data-do": "tick", value: id, tabindex: -1 }),
      ],
      ["Job", "id", ({ id }) => rowLink(amended({ job: id }), id, id === rows[0].id)],
      ["State", "state", ({ state, group }) => badge(state, group)],
      rows.some(({ name }) => name !== rows[0].name) && ["Name", "name cut spare", ({ name }) => name],
      isStudy && ["Parameters", "mono cut", ({ parameters }) => parameters],
      [
        "Command",
        `mono cut${isStudy ? " spare" : ""}`,
        ({ command }) => h("span", { title: command }, brief(command)),
      ],
      ["Site", "site cut spare", ({ site }) => site],
      ["Run time", "time number roomy", runTime],
      ["Detail", "detail faint cut", ({ detail }) => detail],
    ].filter(Boolean);
  }

  function selection() {
    const all = h("button.quiet", { "data-do": "all", "aria-keyshortcuts": "a" }, "Select all that match");
    const clear = h("button.quiet", { "data-do": "clear", "aria-keyshortcuts": "Escape" }, "Clear");
    if (selecting) return [h("span", `Selecting, ${number(selecting.found)} so far`), clear];
    if (selected.size) return [h("strong", `${number(selected.size)} selected`), buttons(), all, clear];
    return [
      h("span.faint", progress || (rows && `${plural(rows.length, "job")} shown`)),
      rows?.length > 0 && all,
    ];
  }

  function pages() {
    const button = (name, key, enabled) =>
      h("button", { "data-do": key, "aria-keyshortcuts": key, disabled: !enabled }, name);
    const back = shown.after && !earlier.has(shown.after) ? "First" : "Previous";
    return (more || shown.after) && [button(back, "p", shown.after), button("Next", "n", more)];
  }

  function select(ids) {
    selecting?.abort();
    [selected, selecting] = [new Set(ids), null];
    draw();
  }

  function toggle(ids, on) {
    const these = new Set(ids);
    select(on ? [...selected, ...ids] : [...selected].filter((id) => !these.has(id)));
  }

  async function selectAll() {
    const mine = (selecting = Object.assign(new AbortController(), { found: 0 }));
    draw();
    try {
      const found = await find(
        { only_ids: true },
        Infinity,
        AbortSignal.any([mine.signal, lifetime]),
        (some) => {
          mine.found = some.length;
          draw();
        },
      );
      select(found.map(({ id }) => id));
    } catch (error) {
      if (error.name === "AbortError") return;
      toast(error.message);
      select([]);
    }
  }

  const element = h("div.list", body, foot);
  onClick(element, {
    tick: (box) => toggle([box.value], box.checked),
    page: (box) =>
      toggle(
        rows.map(({ id }) => id),
        box.checked,
      ),
    all: selectAll,
    clear: () => select([]),
    act: async ({ dataset }, event) => (await act(dataset.verb, { ids: [...selected] }, event)) && select([]),
    p: () => location.assign(amended({ after: earlier.get(shown.after) })),
    n() {
      earlier.set(rows.at(-1).id, shown.after);
      location.assign(amended({ after: rows.at(-1).id }));
    },
  });

  return {
    element,
    show(parameters) {
      const differs = (name) => parameters[name] !== shown[name];
      const refiltered = body.ariaBusy === null || FILTERS.some(differs);
      const moved = refiltered || differs("after");
      shown = parameters;
      if (!moved) return draw();
      [more, body.ariaBusy, body.scrollTop] = [false, "true", 0];
      if (refiltered) select([]);
      watch.refresh();
    },
  };
}

/** A function that leaves out the words which all these commands have in the same place, if they are long. */
function abridger(commands) {
  const [first, ...others] = commands.map((command) => command.split(" "));
  const isShared = (place) => others.every((words) => words[place] === first[place]);
  if (!others.length || commands.every((command) => command.length <= SHORT || command === commands[0]))
    return (command) => command;
  // An option stays with the value that differs.
  const stays = (word, place) => !isShared(place) || (word.startsWith("-") && !isShared(place + 1));
  return (command) =>
    command
      .split(" ")
      .map((word, place) => (stays(word, place) ? word : "…"))
      .filter((word, place, words) => word !== "…" || words[place - 1] !== "…")
      .join(" ");
}
