// One job: its story and what it waits for, its output, and its ad.

import { act, buttons } from "../actions.js";
import { get } from "../api.js";
import { h, onClick, patch } from "../dom.js";
import { classad, groupOf, mebibytes, moment, plain, span } from "../format.js";
import { Watch } from "../live.js";
import { badge, choices, empty, facts, field, problem, prose, ticking } from "../parts.js";
import { address, amended } from "../route.js";
import { outputPane } from "./output.js";

const TABS = { story: "Story", stdout: "Output", stderr: "Errors", ad: "Ad" };
const MOST_EVENTS = 200;
const EVENT_TONES = { started: "running", held: "held", evicted: "held", removed: "removed" };
const EVENT_PARTS = {
  site: (site) => `at ${site}`,
  batch_id: (id) => `as ${id}`,
  host: (host) => `on ${host}`,
  exit_code: (code) => `with code ${code}`,
  signal: (signal) => `by signal ${signal}`,
  names: (names) => names.join(", "),
};

export function jobPanel(lifetime) {
  let [id, tab, told] = [undefined, "story", null];
  const [head, body, output] = [h("div.head"), h("div.scroll", { tabindex: 0 }), outputPane(lifetime)];
  const sought = field({ "aria-label": "Find in the ad", placeholder: "Find an attribute or value" }, draw);
  const finder = h("div.toolbar", sought);
  const element = h("aside.panel", { "aria-label": "Job", hidden: true }, head, finder, body, output.element);

  const watch = new Watch(lifetime, update, (message) => patch(body, problem(message)), { every: 10 });

  async function update(signal) {
    if (!id) return Infinity;
    told = await get(`/v1/jobs/${encodeURIComponent(id)}/why`, signal);
    draw();
  }

  function draw() {
    const state = told?.ad.GridState;
    const streaming = Boolean(told) && tab.startsWith("std");
    [element.hidden, finder.hidden, body.hidden] = [!id, tab !== "ad", streaming];
    output.show(streaming ? { id, stream: tab, state } : {});
    const close = { href: amended({ job: null }), "aria-label": "Close", "aria-keyshortcuts": "Escape" };
    const tabs = Object.entries(TABS).map(([name, content]) => ({
      href: amended({ tab: name === "story" ? null : name }),
      chosen: name === tab,
      content,
    }));
    patch(
      head,
      h(
        "header",
        h("h2.cut", `Job ${id}`),
        state && badge(state, groupOf(state)),
        h("div.buttons", buttons({ counts: { [groupOf(state)]: 1 } }), h("a.close", close, "×")),
      ),
      choices("tabs", "About the job", "o", tabs),
    );
    patch(body, told && !streaming && (tab === "ad" ? attributes(told.ad, sought.value) : story(told)));
  }

  onClick(head, { act: ({ dataset }) => act(dataset.verb, [id], `job ${id}`, { single: true }) });

  return {
    element,
    show(parameters) {
      const wanted = /^\d+\.\d+$/.test(parameters.job) ? parameters.job : undefined;
      tab = Object.hasOwn(TABS, parameters.tab) ? parameters.tab : "story";
      if (wanted !== id) {
        [id, told] = [wanted, null];
        watch.refresh();
      }
      draw();
    },
  };
}

function story({ ad, events, reasons, command }) {
  const own = [ad.HoldReason, ad.DataError, ad.ExitReason, ad.GridJobStatus, ad.GridMessage]
    .filter(Boolean)
    .map(plain);
  const isRepeated = (text) => reasons.some((reason) => reason.toLowerCase().includes(text.toLowerCase()));
  const said = [...own.filter((text) => !isRepeated(text)), ...reasons];
  const all = [{ time: ad.QDate, kind: "submitted" }, ...events];
  const hidden = Math.max(all.length - MOST_EVENTS, 0);
  return [
    said.length > 0 &&
      h(
        "div.reasons",
        { "data-tone": groupOf(ad.GridState) },
        said.map((text) => h("p", prose(text))),
        command && h("p", "Next: ", h("span.mono", plain(command))),
      ),
    summary(ad),
    h("h3", "Events"),
    hidden > 0 && h("p.faint", prose(`${hidden} earlier events are left out; \`grid why\` lists them all.`)),
    h("ol.story", all.slice(hidden).map(event)),
  ];
}

/** A submit file can give any attribute any value, so nothing is taken for a number without a look. */
function summary(ad) {
  const amount = (name, show) => (typeof ad[name] === "number" ? show(ad[name]) : plain(ad[name]));
  const list = (...parts) => parts.filter(Boolean).join(", ");
  const mono = (text) => text && h("span.mono", text);
  const before = Number(ad.RemoteWallClockTime) || 0;
  const cpu = (Number(ad.RemoteUserCpu) || 0) + (Number(ad.RemoteSysCpu) || 0);
  const batch = ad.DAGManJobId ?? ad.ClusterId;
  const node = { dag: plain(ad.DAGManJobId), node: plain(ad.DAGNodeName) };
  return facts([
    ["Batch", h("a", { href: amended({ batch, after: null }) }, plain(ad.JobBatchName ?? batch))],
    ["DAG node", ad.DAGManJobId && h("a", { href: address("dags", node) }, node.node || node.dag)],
    ["Owner", plain(ad.GridUser)],
    [
      "Command",
      mono(ad.DataSource ? "" : `${plain(ad.Cmd).split("/").at(-1)} ${plain(ad.Arguments)}`.trim()),
    ],
    ["From", mono(plain(ad.DataSource))],
    ["To", mono(plain(ad.DataDestination))],
    ["Place", list(plain(ad.AssignedSite ?? ad.GridSite), plain(ad.LastRemoteHost))],
    ["Batch job", plain(ad.GridJobId)],
    [
      "Asks for",
      list(
        amount("RequestCpus", (count) => `${count} core${count === 1 ? "" : "s"}`),
        amount("RequestMemory", mebibytes),
        amount("RequestGPUs", (count) => count && `${count} GPU${count === 1 ? "" : "s"}`),
        amount("BatchRuntime", span),
      ),
    ],
    [
      "Run time",
      ad.GridState === "running" ? ticking(ad.JobCurrentStartDate - before) : before > 0 && span(before),
    ],
    ["Used", list(cpu > 0 && `${span(cpu)} of CPU`, amount("MemoryUsage", mebibytes))],
  ]);
}

function event(happened) {
  const { time, kind, reason } = happened;
  const tone =
    kind === "exited" ? (happened.exit_code === 0 ? "done" : "failed") : (EVENT_TONES[kind] ?? "idle");
  const parts = Object.entries(EVENT_PARTS).filter(([name]) => (happened[name] ?? "") !== "");
  const detail = parts.map(([name, say]) => say(happened[name])).join(" ");
  return h(
    "li",
    h("time.faint", moment(time, true)),
    badge(kind, tone),
    h("span", detail, reason && h("p", prose(reason))),
  );
}

function attributes(ad, sought) {
  const pairs = Object.entries(ad)
    .map(([name, value]) => [name, classad(value)])
    .filter((pair) => pair.join(" = ").toLowerCase().includes(sought.trim().toLowerCase()))
    .sort(([one], [other]) => one.localeCompare(other));
  return pairs.length ? h("div.ad.mono", facts(pairs)) : empty("No attribute matches.");
}
