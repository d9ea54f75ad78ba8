// Starts the page, and shows the view that the address names.

import { isSignedIn } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { capital, moment } from "./format.js";
import { listen } from "./keys.js";
import { follow } from "./live.js";
import { badge } from "./parts.js";
import { address, current } from "./route.js";
import { credentialsView } from "./views/credentials.js";
import { dagsView } from "./views/dags.js";
import { arrive, entranceView } from "./views/entrance.js";
import { jobsView } from "./views/jobs.js";
import { sitesView } from "./views/sites.js";
import { studyView } from "./views/study.js";
import { throughputView } from "./views/throughput.js";

/** A view is given the signal of its end, and returns `{element, show(parameters)}`. */
const VIEWS = new Map([
  ["jobs", ["Jobs", jobsView]],
  ["sites", ["Sites", sitesView]],
  ["throughput", ["Throughput", throughputView]],
  ["dags", ["DAGs", dagsView]],
  ["credentials", ["Credentials", credentialsView]],
  ["results", ["Results", studyView]],
]);
const THEMES = ["auto", "light", "dark"];

const lastAddress = new Map();
let shown;

function navigate() {
  const { view: name, ...parameters } = current();
  if (!VIEWS.has(name)) return location.replace(address("jobs"));
  if (shown?.name !== name) {
    const [title, make] = VIEWS.get(name);
    const lifetime = new AbortController();
    shown?.lifetime.abort();
    shown = { name, lifetime, ...make(lifetime.signal) };
    byId("view").replaceChildren(shown.element);
    document.title = `${title} · gridmanager`;
  }
  lastAddress.set(name, location.hash);
  const link = ([each, [title]], index) => {
    const href = each === name ? address(each) : (lastAddress.get(each) ?? address(each));
    return h("a", { href, "aria-current": each === name && "page", "aria-keyshortcuts": index + 1 }, title);
  };
  patch(byId("views"), [...VIEWS].map(link));
  shown.show(parameters);
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("theme", theme);
  patch(byId("theme"), `${capital(theme)} theme`);
}

function showConnection(current, since) {
  patch(byId("connection"), current ? badge("Live", "done") : badge("No answer", "failed"));
  patch(byId("since"), since ? `What you see is as of ${moment(since, true)}.` : "");
  byId("lost").hidden = current;
  document.body.classList.toggle("stale", !current);
}

setTheme(localStorage.getItem("theme") ?? "auto");
byId("theme").addEventListener("click", () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
});
byId("help").addEventListener("click", () => byId("keys").showModal());
listen();

if (location.pathname !== "/") {
  arrive();
} else if (isSignedIn()) {
  addEventListener("hashchange", navigate);
  navigate();
  follow(showConnection);
} else {
  byId("view").replaceChildren(entranceView());
  byId("view").querySelector("input").focus();
}
