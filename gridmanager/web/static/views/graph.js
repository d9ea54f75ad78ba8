// A DAG's picture. The manager lays it out once, and the page colours it as the nodes change.

import { Refusal, get } from "../api.js";
import { h, onClick, patch, svg } from "../dom.js";
import { empty } from "../parts.js";

const GEOMETRY = ["x", "y", "width", "height", "rx", "d", "stroke-width", "stroke-dasharray"];
const MARGIN = 16;
const ZOOM = { least: 0.05, most: 2, step: 1.3, legible: 0.9 };

const policy = globalThis.trustedTypes?.createPolicy("graph", { createHTML: (text) => text });

export function graphPane(chose) {
  let [picture, boxes, loaded, chosen, scale] = [null, new Map(), null, null, 1];
  const reveal = (box) => box?.scrollIntoView({ block: "center", inline: "center" });
  const canvas = h("div.canvas", { tabindex: 0, role: "img", "aria-label": "The DAG's graph" });
  const button = (name, key, text) =>
    h("button", { "data-do": name, "aria-keyshortcuts": key, "aria-label": `Zoom ${name}` }, text);
  const controls = h(
    "div.buttons",
    button("out", "-", "−"),
    button("in", "+", "+"),
    button("to fit", "0", "Fit"),
  );
  const element = h("div.graph", canvas, controls);

  const whole = () => picture.viewBox.baseVal;
  const fitting = () =>
    Math.min(canvas.offsetWidth / whole().width, canvas.offsetHeight / whole().height, 1.15) * 0.97;

  function zoom(wanted) {
    const [left, top] = [
      canvas.scrollLeft + canvas.clientWidth / 2,
      canvas.scrollTop + canvas.clientHeight / 2,
    ];
    const before = scale;
    scale = Math.min(Math.max(wanted, Math.min(ZOOM.least, fitting())), ZOOM.most);
    for (const side of ["width", "height"]) picture.setAttribute(side, whole()[side] * scale);
    canvas.scrollTo(
      (left * scale) / before - canvas.clientWidth / 2,
      (top * scale) / before - canvas.clientHeight / 2,
    );
  }

  function clear(message) {
    [picture, boxes, loaded, chosen, controls.hidden] = [null, new Map(), null, null, true];
    canvas.replaceChildren(message ? empty(message) : "");
    element.classList.toggle("absent", Boolean(message));
  }

  onClick(element, {
    in: () => zoom(scale * ZOOM.step),
    out: () => zoom(scale / ZOOM.step),
    "to fit": () => zoom(fitting()),
    node: (box) => chose(box.dataset.node),
  });

  return {
    element,
    clear,
    async load(path, nodes, signal) {
      const version = `${path} ${nodes.length}`;
      if (loaded === version) return;
      try {
        const { graph } = await get(`${path}/graph?format=svg`, signal);
        clear();
        canvas.replaceChildren((picture = copied(graph)));
      } catch (error) {
        if (!(error instanceof Refusal) || error.status !== 400) throw error;
        clear(error.message);
      }
      loaded = version;
      if (!picture) return;
      boxes = new Map([...picture.querySelectorAll("[data-node]")].map((box) => [box.dataset.node, box]));
      controls.hidden = false;
      const { x, y, width, height } = picture.getBBox();
      picture.setAttribute(
        "viewBox",
        [x - MARGIN, y - MARGIN, width + 2 * MARGIN, height + 2 * MARGIN].join(" "),
      );
      zoom(Math.max(fitting(), ZOOM.legible));
      reveal(boxes.get((nodes.find((node) => node.group === "running") ?? nodes[0])?.name));
    },
    /** A node that has just failed or been held is brought into view, unless the user has chosen one. */
    colour(nodes, name) {
      let news;
      for (const { name: each, tone, word, reason, troubled } of nodes) {
        const box = boxes.get(each);
        if (!box) continue;
        if (box.dataset.tone !== tone) {
          box.dataset.tone = tone;
          if (troubled) news ??= box;
        }
        patch(box.firstChild, [each, word, reason].filter(Boolean).join(": "));
      }
      if (news && !name) {
        zoom(Math.max(scale, ZOOM.legible));
        reveal(news);
      }
      if (boxes.get(name) === chosen) return;
      chosen?.classList.remove("chosen");
      chosen = boxes.get(name);
      chosen?.classList.add("chosen");
      chosen?.scrollIntoView({ block: "nearest", inline: "nearest" });
    },
  };
}

/** None of the parsed picture enters the page. It is drawn anew from its shapes and its text. */
function copied(source) {
  const original = new DOMParser().parseFromString(
    policy?.createHTML(source) ?? source,
    "image/svg+xml",
  ).documentElement;
  const shape = (element) => Object.fromEntries(GEOMETRY.map((name) => [name, element.getAttribute(name)]));
  const edges = [...original.querySelectorAll("g > path")].map((edge) =>
    svg("path.edge", { ...shape(edge), "marker-end": edge.hasAttribute("marker-end") && "url(#arrow)" }),
  );
  const nodes = [...original.querySelectorAll("[data-node]")].map((node) => {
    const [box, label] = [shape(node.querySelector("rect")), node.querySelector("text")];
    const attributes = { "data-node": node.getAttribute("data-node"), "data-do": "node" };
    return svg("g", attributes, svg("title"), svg("rect", box), svg("text", shape(label), label.textContent));
  });
  const tip = {
    id: "arrow",
    viewBox: "0 0 8 8",
    refX: 8,
    refY: 4,
    markerWidth: 6,
    markerHeight: 6,
    orient: "auto",
  };
  const arrow = svg("marker", tip, svg("path", { d: "M0 0L8 4L0 8z" }));
  return svg("svg", arrow, edges, nodes);
}
