// One column of a table against another.

import { svg } from "../dom.js";

const HEIGHT = 300;
const MARGIN = { left: 64, right: 28, top: 14, bottom: 44 };
const LABEL_WIDTH = 80;
const LONGEST_LABEL = 12;

/** A number in six digits at most. */
export const figure = (value) =>
  Number.isInteger(value) || Math.abs(value) >= 1e-4
    ? String(Number.isInteger(value) ? value : Number(value.toPrecision(6)))
    : Number(value.toPrecision(6)).toExponential();

/**
 * Each point is `{x, y, tone, href, tip}`, and each of the `axes` x and y is `{name, isLog}`. An axis whose
 * values are text has a place for each.
 */
export function scatter(points, axes, width) {
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const values = (name) => points.map((point) => point[name]);
  const x = scale(values("x"), axes.x.isLog, MARGIN.left, right, (right - MARGIN.left) / LABEL_WIDTH);
  const y = scale(values("y"), axes.y.isLog, bottom, MARGIN.top, 6);
  const text = (content, across, down, anchor, more) =>
    svg("text", { x: across, y: down, "text-anchor": anchor, ...more }, content);
  const middle = (MARGIN.top + bottom) / 2;
  return svg(
    "svg.chart.scatter",
    { width, height: HEIGHT, role: "img", "aria-label": `${axes.y.name} against ${axes.x.name}` },
    y.ticks.map(([at, label]) => [
      svg("line", { x1: MARGIN.left, x2: right, y1: at, y2: at }),
      text(label, MARGIN.left - 8, at + 4, "end"),
    ]),
    x.ticks.map(([at, label]) => [
      svg("line", { x1: at, x2: at, y1: MARGIN.top, y2: bottom }),
      text(label, at, bottom + 16, "middle"),
    ]),
    text(axes.x.name, (MARGIN.left + right) / 2, HEIGHT - 8, "middle"),
    text(axes.y.name, 14, middle, "middle", { transform: `rotate(-90 14 ${middle})` }),
    points.map((point) =>
      svg(
        "a",
        { href: point.href, tabindex: -1, "data-tone": point.tone },
        svg("title", point.tip),
        svg("circle", { cx: x.place(point.x), cy: y.place(point.y), r: points.length > 500 ? 2 : 4 }),
      ),
    ),
  );
}

/** The pixel of each value between `start` and `end`, and about so many ticks, as `[pixel, label]`. */
function scale(values, isLog, start, end, most) {
  const between = (share) => Math.round(start + (end - start) * share) + 0.5;
  if (values.some((value) => typeof value === "string")) {
    const names = [...new Set(values)].sort(new Intl.Collator("en", { numeric: true }).compare);
    const places = new Map(names.map((name, index) => [name, between((index + 0.5) / names.length)]));
    const labelled = names.filter((_, index) => index % Math.ceil(names.length / most) === 0);
    const short = (name) => (name.length > LONGEST_LABEL ? `${name.slice(0, LONGEST_LABEL - 1)}…` : name);
    return { place: (name) => places.get(name), ticks: labelled.map((n) => [places.get(n), short(n)]) };
  }
  const forth = isLog ? Math.log10 : (value) => value;
  let [low, high] = [Math.min(...values.map(forth)), Math.max(...values.map(forth))];
  if (high - low <= Math.abs(high) * 1e-12) {
    const room = Math.abs(high) / 10 || 1;
    [low, high] = [low - room, high + room];
  }
  const least = Math.max((high - low) / Math.max(most, 2), isLog ? 1 : 0);
  const gap = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(least))).find((g) => g >= least);
  const [first, last] = [Math.floor(low / gap), Math.ceil(high / gap)];
  const place = (value) => between((forth(value) / gap - first) / (last - first));
  const tick = (_, index) => {
    const value = Number((isLog ? 10 ** ((first + index) * gap) : (first + index) * gap).toPrecision(14));
    const isPlain = !value || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e6);
    return [between(index / (last - first)), isPlain ? String(value) : value.toExponential()];
  };
  return { place, ticks: Array.from({ length: last - first + 1 }, tick) };
}
