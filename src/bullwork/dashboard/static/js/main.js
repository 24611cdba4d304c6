// Routes by the address's fragment, and keeps the open page fresh.
//
// A page module exports `open(params, repaint)`, which returns:
//   title, section   for the browser's tab and the navigation
//   load(isPoll)     reads from the API
//   draw()           the page's elements, from what was last loaded
//   isCostly         optional: true while it reads so much that it should be refreshed rarely
//   showsAlerts      optional: true if `shared.alerts` should be kept fresh
//   failed()         optional: told when a refresh has failed
//   notFound()       optional: what to show when the API answers "not_found"
//   drawn(), close() optional, for what lives outside those elements

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { now, setClock, span } from "./format.js";
import * as dead from "./pages/dead.js";
import * as events from "./pages/events.js";
import * as job from "./pages/job.js";
import * as jobs from "./pages/jobs.js";
import * as keys from "./pages/keys.js";
import * as overview from "./pages/overview.js";
import * as schedules from "./pages/schedules.js";
import * as workers from "./pages/workers.js";
import * as workflow from "./pages/workflow.js";
import * as workflows from "./pages/workflows.js";
import { empty, header, notice } from "./parts.js";
import { shared } from "./state.js";
import { drawShell, listen } from "./shell.js";

const PAGES = new Map(
  Object.entries({ "": overview, jobs, job, dead, workers, schedules, workflows, workflow, keys, events }),
);
const [POLL_MS, RARE_POLL_MS] = [2000, 15_000];
const OUTAGES = {
  broker_unavailable: "The broker is not answering",
  unreachable: "The dashboard’s server is not answering",
};
const PROBLEMS = {
  ...OUTAGES,
  unsupported: "Not available with this set-up",
  not_found: "Not found",
  unauthenticated: "Sign in again",
  forbidden: "Not allowed",
};

const root = document.getElementById("page");
let view;
let timer;
let turn = 0;

function route() {
  const [, name, search] = location.hash.match(/^#?\/?([^?]*)(.*)$/);
  const isSameKind = view?.name === name;
  view?.page.close?.();
  const opened = { name, loadedAt: null, error: null };
  const params = Object.fromEntries(new URLSearchParams(search));
  opened.page = (PAGES.get(name) ?? overview).open(params, () => view === opened && opened.loadedAt && paint());
  // A changed filter keeps the elements, and so the focus. Another page starts afresh.
  if (!isSameKind) {
    patch(root, h("div.loading", { "aria-label": "Loading" }));
    scrollTo(0, 0);
    if (view) document.getElementById("main").focus({ preventScroll: true });
  }
  view = opened;
  root.ariaBusy = "true";
  drawShell(view.page.section, Boolean(shared.meta));
  refresh();
}

async function loadShared({ showsAlerts }) {
  shared.meta ??= await get("meta");
  const [status, live] = await Promise.all([get("queues", { alerts: showsAlerts }), get("workers")]);
  setClock(status.now);
  shared.alerts = status.alerts ?? shared.alerts;
  Object.assign(shared, { queues: status.queues, unusable: status.unusable, workers: live.workers });
}

async function refresh(isPoll = false) {
  clearTimeout(timer);
  const [mine, current, began] = [++turn, view, performance.now()];
  let error = null;
  try {
    await loadShared(current.page);
    if (mine === turn) await current.page.load(isPoll && current.loadedAt !== null);
  } catch (caught) {
    error = caught;
  }
  if (mine !== turn) return;
  // A slow store is asked less often.
  const paced = Math.min(Math.max(POLL_MS, 5 * (performance.now() - began)), RARE_POLL_MS);
  const pause = current.page.isCostly ? RARE_POLL_MS : paced;
  timer = setTimeout(() => document.hidden || refresh(true), error ? POLL_MS : pause);
  current.error = error;
  if (error) current.page.failed?.();
  else current.loadedAt = now();
  paint();
  if (error && !error.code) throw error;
}

function paint() {
  const { page, error, loadedAt } = view;
  const outage = OUTAGES[error?.code];
  const isStale = Boolean(outage && loadedAt);
  document.title = `${page.title} · bullwork`;
  drawShell(page.section, !outage);
  patch(
    document.getElementById("banner"),
    isStale &&
      notice(
        "failure",
        h("span", h("strong", `${outage}. `), error.message),
        h("span", { "aria-hidden": "true" }, `Showing data from ${span(now() - loadedAt)} ago; retrying.`),
      ),
  );
  root.classList.toggle("stale", isStale);
  root.ariaBusy = "false";
  if (error && !isStale) {
    const picture = error.code === "not_found" ? "search" : "off";
    const advice = outage && h("span.block", "This page keeps trying, and recovers by itself.");
    const explained = error.code === "not_found" && page.notFound?.();
    const state = explained || empty(picture, PROBLEMS[error.code] ?? "That did not work", error.message, advice);
    patch(root, [header(page.title), h("div.card", { class: outage && "failure", "data-key": "problem" }, state)]);
  } else {
    patch(root, page.draw());
    page.drawn?.();
  }
}

shared.refresh = () => refresh();
addEventListener("hashchange", route);
document.addEventListener("visibilitychange", () => document.hidden || refresh(true));
listen();
route();
