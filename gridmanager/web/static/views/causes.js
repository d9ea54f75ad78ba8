// The causes of failures and holds. Each is a filter, and the chosen one comes with its advice.

import { post } from "../api.js";
import { h, onClick, patch } from "../dom.js";
import { number, plural, sum } from "../format.js";
import { Watch } from "../live.js";
import { badge, prose } from "../parts.js";
import { amended } from "../route.js";
import { adviceHandlers, steps } from "./advice.js";

const AT_FIRST = 4;

export function causeList(lifetime) {
  let [groups, shown, example, advice] = [[], {}, undefined, []];
  const element = h("div.causes");
  const watch = new Watch(lifetime, update, () => told([]), { every: 10 });

  async function update(signal) {
    if (!example) return Infinity;
    told((await post("/page/job", { job: example }, signal)).advice);
  }

  function told(steps) {
    advice = steps;
    draw();
  }

  function draw() {
    const listed = groups.filter(({ id }, place) => shown.causes || place < AT_FIRST || id === shown.cause);
    const rest = groups.filter((group) => !listed.includes(group));
    const more = `${rest.at(-1)?.id ? plural(rest.length, "more cause") : "More causes"}`;
    const others = plural(sum(rest.map(({ count }) => count)), "job");
    const everyJob = h("a", { href: amended({ cause: null, after: null }) }, "Show all jobs");
    patch(
      element,
      listed.map((group) => [row(group), group.id === shown.cause && steps(advice)]),
      rest.length > 0 && h("a.more", { href: amended({ causes: "all" }) }, `${more}, of ${others}`),
      shown.causes &&
        groups.length > AT_FIRST &&
        h("a.more", { href: amended({ causes: null }) }, "Fewer causes"),
      shown.cause &&
        !example &&
        h("p.note", "Only jobs with a cause that is not listed are shown. ", everyJob),
    );
  }

  function row({ id, state, count, cause, jobs }) {
    const chosen = id === shown.cause;
    const href = amended({ cause: chosen ? null : id, state: null, after: null });
    const content = [
      badge(`${number(count)} ${state}`, state),
      h("span.text", { title: cause }, prose(cause)),
    ];
    return h(
      "div.cause",
      { "aria-current": chosen && "true" },
      h(id ? "a.filter" : "span.filter", { href: id && href }, content),
      jobs.slice(0, 1).map((job) => h("a.example", { href: amended({ job }), title: "An example" }, job)),
    );
  }

  onClick(
    element,
    adviceHandlers(() => ({ job: example })),
  );

  return {
    element,
    show(causes, parameters) {
      [groups, shown] = [causes, parameters];
      const first = groups.find(({ id }) => id === shown.cause)?.jobs[0];
      if (first !== example) {
        [example, advice] = [first, []];
        watch.refresh();
      }
      draw();
    },
  };
}
