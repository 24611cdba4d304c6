// What surrounds every page: navigation, the broker's status, the theme and the keyboard.

import { link } from "./api.js";
import { openDialog } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { openEnqueue } from "./enqueue.js";
import { compact, sum } from "./format.js";
import { lookUp } from "./lookup.js";
import { badge, button, icon } from "./parts.js";
import { go, shared } from "./state.js";

// Route, label, icon, and the key that follows "g".
const SECTIONS = [
  ["", "Overview", "overview", "o"],
  ["jobs", "Jobs", "jobs", "j"],
  ["dead", "Dead letters", "dead", "d"],
  ["workers", "Workers", "workers", "w"],
  ["schedules", "Schedules", "schedules", "s"],
  ["workflows", "Workflows", "workflows", "f"],
  ["keys", "Keys", "keys", "k"],
  ["events", "Events", "events", "e"],
];

const byId = (id) => document.getElementById(id);
const canAct = () => shared.meta?.read_only === false;

export function drawShell(section, isConnected) {
  const { meta, queues, workers } = shared;
  const tallies = { dead: sum(queues, (queue) => queue.dead_letters), workers: workers.length };
  const entry = ([route, label, picture]) =>
    h(
      "a",
      { href: link(route), "aria-current": route === section && "page" },
      icon(picture),
      label,
      tallies[route] > 0 && h("span.tally", { class: route }, compact(tallies[route])),
    );
  patch(byId("nav"), SECTIONS.map(entry));
  patch(byId("tools"), [
    canAct() &&
      button([icon("plus"), h("span", "Enqueue")], openEnqueue, { class: "primary", "aria-label": "Enqueue a job" }),
    meta?.read_only && badge("read-only", "revoked"),
    button(icon("theme"), switchTheme, { class: "square", "aria-label": "Switch theme", title: "Switch theme" }),
    button("?", showKeys, { class: "square keys", "aria-label": "Keyboard shortcuts", title: "Keyboard shortcuts" }),
  ]);
  patch(byId("where"), [
    h("strong", { class: isConnected ? "success" : "failure" }, isConnected ? "Connected" : "Not connected"),
    meta && [
      h("span", { title: meta.broker }, meta.broker.replace(/^SQLite .*\//, "SQLite ")),
      h("span", `namespace ${meta.namespace}`),
    ],
  ]);
}

function switchTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  shared.refresh();
  localStorage.setItem("bullwork-theme", root.dataset.theme);
}

function showKeys() {
  const row = (keys, meaning) => [
    h(
      "dt",
      keys.map((key) => h("kbd", key)),
    ),
    h("dd", meaning),
  ];
  const dialog = openDialog("Keyboard shortcuts", [
    h(
      "dl.shortcuts",
      row(["/"], "Search all jobs"),
      canAct() && row(["n"], "Enqueue a job"),
      row(["j", "k"], "Next or previous row"),
      SECTIONS.map(([, label, , key]) => row(["g", key], label)),
    ),
    h(
      "footer",
      button("Close", () => dialog.close()),
    ),
  ]);
}

function moveRow(step) {
  const rows = [...document.querySelectorAll("main tbody tr")].filter((row) => row.querySelector("a, button"));
  rows[rows.indexOf(document.activeElement.closest("tr")) + step]?.querySelector("a, button").focus();
}

export function listen() {
  const lookup = byId("lookup").querySelector("input");
  byId("skip").onclick = () => byId("main").focus();
  byId("lookup").onsubmit = (event) => {
    event.preventDefault();
    if (lookup.value.trim()) lookUp(lookup.value.trim());
    lookup.value = "";
  };
  const keys = {
    "/": () => lookup.focus(),
    "?": showKeys,
    n: () => canAct() && openEnqueue(),
    j: () => moveRow(1),
    k: () => moveRow(-1),
  };
  let previous = "";
  addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input, textarea, select") || document.querySelector("dialog");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
    const section = previous === "g" && SECTIONS.find(([, , , key]) => key === event.key);
    const act = section ? () => go(link(section[0])) : keys[event.key];
    previous = event.key;
    if (act) {
      event.preventDefault();
      act();
    }
  });
}
