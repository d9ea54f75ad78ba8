// One job: its story and what it waits for, its output, and its ad.

import { act, buttons } from "../actions.js";
import { post } from "../api.js";
import { h, onClick, patch } from "../dom.js";
import { classad, mebibytes, moment, number, plain, setClock, span } from "../format.js";
import { Watch } from "../live.js";
import { badge, choices, empty, facts, field, problem, prose, ticking } from "../parts.js";
import { address, amended } from "../route.js";
import { adviceHandlers, steps } from "./advice.js";
import { outputPane } from "./output.js";

const TABS = { story: "Story", stdout: "Output", stderr: "Errors", ad: "Ad" };

export function jobPanel(lifetime) {
  let [subject, shown, told] = [{}, {}, null];
  const [head, body, output] = [h("div.head"), h("div.scroll", { tabindex: 0 }), outputPane(lifetime)];
  const sought = field(
    { "aria-label": "Find in the ad", placeholder: "Find an attribute or value" },
    (find) => location.replace(amended({ find })),
  );
  const finder = h("div.toolbar", sought.element);
  const element = h("aside.panel", { "aria-label": "Job", hidden: true }, head, finder, body, output.element);

  function failed(message) {
    told = null;
    draw();
    patch(body, problem(message));
  }

  const watch = new Watch(lifetime, update, failed, { every: 10 });

  async function update(signal) {
    if (!subject.job) return Infinity;
    told = await post("/page/job", subject, signal);
    setClock(told.now);
    draw();
  }

  function draw() {
    const job = told?.job;
    const tab = Object.hasOwn(TABS, shown.tab) && job !== null ? shown.tab : "story";
    const stream = job?.streams[tab];
    [element.hidden, finder.hidden, body.hidden] = [!subject.job, tab !== "ad", Boolean(stream)];
    output.show(stream ? { ...stream, id: job.id, state: job.state, starts: job.ad.NumJobStarts } : {});
    const closed = amended({ job: null, node: null, find: null });
    const close = h("a.close", { href: closed, "aria-label": "Close", "aria-keyshortcuts": "Escape" }, "×");
    const title = subject.node ? `Node ${subject.node}` : `Job ${job?.id ?? subject.job}`;
    const tabs = Object.entries(TABS).map(([name, content]) => ({
      href: amended({ tab: name === "story" ? null : name }),
      chosen: name === tab,
      content,
    }));
    patch(
      head,
      h("header", h("h2.cut", { title }, title), job && badge(job.state, job.group), close),
      job !== null &&
        h(
          "div.strip",
          choices("tabs", "About the job", "o", tabs),
          h("div.buttons", buttons({ verbs: job?.verbs ?? [] })),
        ),
    );
    patch(body, told && !stream && (tab === "ad" ? attributes(job.ad, shown.find ?? "") : story(told)));
  }

  onClick(head, { act: ({ dataset }, event) => act(dataset.verb, { ids: [told.job.id] }, event) });
  onClick(
    body,
    adviceHandlers(() => subject),
  );

  return {
    element,
    /** `wanted` has a `job`, and perhaps a `node` if that is a DAG. */
    show(wanted, parameters) {
      shown = parameters;
      sought.follow(shown.find);
      if (wanted.job !== subject.job || wanted.node !== subject.node) {
        [subject, told] = [wanted, null];
        watch.refresh();
      }
      draw();
    },
  };
}

function story({ job, reasons, advice }) {
  const said = reasons.map((text) => (text.startsWith("  ") ? h("p.mono", text) : h("p", prose(text))));
  return [
    said.length > 0 && h("div.reasons", { "data-tone": job?.group ?? "idle" }, said),
    steps(advice),
    job && [
      summary(job),
      h("h3", "Events"),
      job.earlier > 0 &&
        h(
          "p.faint",
          prose(`${number(job.earlier)} earlier events are left out; \`grid why -a\` lists them.`),
        ),
      h("ol.story", job.events.map(event)),
    ],
  ];
}

/** A submit file can give any attribute any value, so nothing is taken for a number without a look. */
function summary({ id, ad, parameters, command, seconds, since, kept }) {
  const amount = (name, show) => (typeof ad[name] === "number" ? show(ad[name]) : plain(ad[name]));
  const list = (...parts) => parts.filter(Boolean).join(", ");
  const mono = (text) => text && h("span.mono", text);
  const memory = (size) => `${ad.MemoryUsageIsLowerBound ? "at least " : ""}${mebibytes(size)}`;
  const cpu = (Number(ad.RemoteUserCpu) || 0) + (Number(ad.RemoteSysCpu) || 0);
  const batch = ad.DAGManJobId ?? ad.ClusterId;
  const node = { dag: plain(ad.DAGManJobId), node: plain(ad.DAGNodeName) };
  return facts([
    ["Batch", h("a", { href: address("jobs", { batch, job: id }) }, plain(ad.JobBatchName ?? batch))],
    ["DAG node", ad.DAGManJobId && h("a", { href: address("dags", node) }, node.node || node.dag)],
    ["Owner", plain(ad.GridUser)],
    ["Parameters", mono(parameters)],
    ["Command", mono(ad.DataSource ? "" : command)],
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
    ["Run time", since ? ticking(since) : seconds !== null && span(seconds)],
    ["Used", list(cpu > 0 && `${span(cpu)} of CPU`, amount("MemoryUsage", memory))],
    ["Software", mono(plain(ad.SoftwareFile))],
    ["Not home yet", kept && prose(`${kept}. \`grid fetch ${id}\` brings them.`)],
  ]);
}

function event({ time, kind, tone, detail, reason }) {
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
