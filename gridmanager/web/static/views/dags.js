// DAGs: the list of them, the chosen one as a graph and as a table of nodes, and one node in detail.

import { act, buttons } from "../actions.js";
import { get, getLines, post } from "../api.js";
import { h, onClick, patch } from "../dom.js";
import { capital, moment, number, plural, sum } from "../format.js";
import { Watch } from "../live.js";
import { badge, choices, empty, note, problem, rowLink, sideList, table, tally } from "../parts.js";
import { address, amended } from "../route.js";
import { graphPane } from "./graph.js";
import { jobPanel } from "./job.js";

const MOST_DAGS = 200;
const PAGE = 200;
/** The manager draws no larger graph. */
const MOST_NODES = 5000;

export function dagsView(lifetime) {
  let [shown, dags, dag, nodes, verbs, trouble] = [{}, null, null, [], [], null];
  const [side, head, remarks] = [h("nav.side", { "aria-label": "DAGs" }), h("header"), h("div.remarks")];
  const [states, rows, foot] = [h("div.toolbar"), h("div.scroll.nodes"), h("footer")];
  const graph = graphPane((node) => location.replace(amended({ node, page: null })));
  const panel = jobPanel(lifetime);
  function failed(message) {
    trouble = message;
    patch(remarks, problem(message));
  }

  const reveal = () => rows.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
  const chosenId = () => Number(shown.dag) || dags?.find((each) => !each.part_of)?.id;
  const sizeOf = ({ counts }) => sum(Object.values(counts));
  const isLarge = (one) => sizeOf(one) > MOST_NODES;

  const listWatch = new Watch(lifetime, updateList, failed);
  const dagWatch = new Watch(lifetime, updateDag, failed);

  async function updateList(signal) {
    const before = chosenId();
    dags = (await get("/v1/dags", signal)).reverse();
    if (chosenId() !== before) location.replace(amended({ dag: chosenId() }));
    draw();
  }

  async function updateDag(signal) {
    const batch = Number(shown.dag);
    if (!batch) return;
    const path = `/v1/dags/${batch}`;
    const [fresh, overview] = await Promise.all([
      get(path, signal),
      post("/page/batches", { batch, limit: 1 }, signal),
    ]);
    const all = isLarge(fresh) ? [...fresh.failed, ...fresh.held] : await getLines(`${path}/nodes`, signal);
    const first = !dag;
    [dag, verbs] = [fresh, overview.verbs];
    nodes = all.map(described).sort((one, other) => other.troubled - one.troubled);
    draw();
    if (first) reveal();
    if (!isLarge(dag)) await graph.load(path, nodes, signal);
    else
      graph.clear(
        `A DAG of over ${number(MOST_NODES)} nodes is not drawn, and only its first failed and held nodes are listed. \`grid dag status --nodes\` lists all.`,
      );
    graph.colour(nodes, shown.node);
  }

  function draw() {
    patch(side, sideList((dags ?? []).slice(0, MOST_DAGS).map(entry)));
    graph.element.hidden = foot.hidden = !dag;
    if (!dag) {
      for (const part of [head, states]) patch(part);
      patch(remarks, trouble && problem(trouble));
      return patch(
        rows,
        dags?.length === 0 && empty("There are no DAGs yet. `grid dag submit FILE` starts one."),
      );
    }
    patch(
      head,
      h("h1.cut", { title: dag.name }, dag.name),
      badge(dag.state, dag.group),
      h(
        "span.faint.cut",
        `DAG ${dag.id} · ${plural(sizeOf(dag), "node")} · submitted ${moment(dag.submitted)}`,
      ),
      h("a", { href: address("jobs", { batch: dag.id }) }, "Jobs"),
      dag.part_of && h("a", { href: address("dags", { dag: dag.part_of }) }, "Outer DAG"),
      h("div.buttons", buttons({ verbs, keys: !shown.node })),
    );
    const rescue = dag.rescue_file && `The rescue file is \`${dag.rescue_file}\`.`;
    const more = dag.warnings.length > 3 && `\`grid dag status ${dag.id}\` has more warnings.`;
    const said = [dag.reason && capital(dag.reason), rescue, ...dag.warnings.slice(0, 3), more];
    patch(remarks, said.filter(Boolean).map(note));
    const among = (group) => nodes.filter((node) => !group || node.group === group);
    const count = (group) => (!isLarge(dag) ? among(group).length : group ? dag.groups[group] : sizeOf(dag));
    const choice = (state) => ({
      href: amended({ state, page: null }),
      chosen: (shown.state ?? null) === state,
      content: [
        state ? badge(state === "removed" ? "Will not run" : capital(state), state) : "All",
        h("span.faint", number(count(state))),
      ],
    });
    patch(states, choices("chips", "States", "s", [null, ...Object.keys(dag.groups)].map(choice)));
    list(among(shown.state));
  }

  function entry(each) {
    const { id, name, groups, part_of: outer } = each;
    const place = { id, href: address("dags", { dag: id }), chosen: id === chosenId() };
    const aside = outer ? `#${id} in #${outer}` : `#${id}`;
    return { ...place, name, aside, counts: groups, whole: sizeOf(each), caption: tally(groups) };
  }

  /** Unless the address names a page, it is that of the chosen node. */
  function list(all) {
    const last = Math.max(Math.ceil(all.length / PAGE), 1);
    const own = Math.floor(all.findIndex((node) => node.name === shown.node) / PAGE) + 1;
    const page = Math.min(Math.max(Math.floor(shown.page) || own, 1), last);
    const some = all.slice((page - 1) * PAGE, page * PAGE);
    const jobs = ({ cluster, kind }) =>
      kind === "subdag"
        ? address("dags", { dag: cluster })
        : address("jobs", { batch: dag.id, job: cluster });
    const columns = [
      [
        "Node",
        "node cut",
        (node) => rowLink(amended({ node: node.name, page: null }), node.name, node === some[0]),
      ],
      ["State", "state", (node) => badge(node.word, node.group)],
      ["Jobs", "id roomy", (node) => node.cluster && h("a", { href: jobs(node) }, node.cluster)],
      ["Retries", "time number spare", (node) => node.retries || null],
      ["Detail", "faint cut", (node) => node.detail],
    ];
    const attributes = ({ name }) => ({ "data-id": name, "aria-current": name === shown.node && "true" });
    patch(rows, some.length ? table("Nodes", columns, some, attributes) : empty("No nodes to list."));
    const turn = (name, key, to) =>
      h(
        "button",
        { "data-do": "turn", value: to, "aria-keyshortcuts": key, disabled: to < 1 || to > last },
        name,
      );
    foot.hidden = last === 1;
    patch(
      foot,
      h("span.faint", `Page ${page} of ${number(last)}`),
      h("div.buttons", turn("Previous", "p", page - 1), turn("Next", "n", page + 1)),
    );
  }

  onClick(head, { act: ({ dataset }, event) => act(dataset.verb, { batch: dag.id }, event) });
  onClick(foot, {
    turn({ value }) {
      location.assign(amended({ page: value }));
      rows.scrollTop = 0;
    },
  });

  const centre = h("section.centre", head, remarks, graph.element, states, h("div.list", rows, foot));
  return {
    element: h("div.columns", side, centre, panel.element),
    show(parameters) {
      const [first, moved] = [!dags, parameters.dag !== shown.dag];
      shown = parameters;
      if (!Number(shown.dag) && chosenId()) location.replace(amended({ dag: chosenId() }));
      if (first) listWatch.refresh();
      if (moved) {
        [dag, nodes, trouble] = [null, [], null];
        graph.clear();
        dagWatch.refresh();
      }
      panel.show(shown.node && shown.dag ? { job: shown.dag, node: shown.node } : {}, shown);
      draw();
      graph.colour(nodes, shown.node);
      reveal();
    },
  };
}

function described(node) {
  const { state, activity, group, reason, stderr, waits_for: parents } = node;
  const word = state === "pre" || state === "post" ? `${state} script` : activity || state;
  const why = [reason, stderr.trimEnd().split("\n").at(-1)].filter(Boolean).join(": ");
  const detail = why || (parents.length > 0 && `after ${parents.join(", ")}`);
  const troubled = group === "failed" || activity === "held";
  // In the graph of a held DAG, the nodes whose own jobs are held stand out.
  return { ...node, word, detail, troubled, tone: group === "held" && !troubled ? "idle" : group };
}
