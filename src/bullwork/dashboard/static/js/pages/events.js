// Workers build events only while someone listens, so this is the one page that subscribes.

import { link } from "../api.js";
import { h } from "../dom.js";
import { EventLog, KEPT } from "../event_log.js";
import { clock, counted, duration, inline, words } from "../format.js";
import { badge, button, empty, header, jobLink, queueSelect, select, table } from "../parts.js";
import { go, knownTasks, shared } from "../state.js";

const TONES = {
  task_started: "started",
  task_progress: "started",
  task_succeeded: "success",
  task_failed: "failure",
  task_retried: "retry",
  task_scheduled: "scheduled",
  queue_paused: "retry",
  worker_online: "success",
};
const KINDS = {
  outcomes: ["Outcomes", "task_succeeded,task_failed,task_retried,task_revoked"],
  failures: ["Failures and retries", "task_failed,task_retried"],
  fleet: ["Workers and queues", "worker_online,worker_offline,worker_heartbeat,queue_paused,queue_resumed"],
  all: ["Everything", null],
};
const GAPS = {
  hidden: "this tab was hidden",
  disconnected: "the connection was down",
};

export function open(params, repaint) {
  const { queue, task, kind = task ? "all" : "outcomes" } = params;
  const choose = (name) => (value) => go(link("events", { ...params, [name]: value }));
  const log = new EventLog({ queue, task, type: KINDS[kind]?.[1] }, paintSoon);
  // A pause holds the rows still. The log goes on listening, so it misses nothing.
  let held = null;
  let isPaintDue = false;

  function paintSoon() {
    if (isPaintDue) return;
    isPaintDue = true;
    requestAnimationFrame(() => {
      isPaintDue = false;
      repaint();
    });
  }

  // A tab that nobody looks at must not slow the workers.
  const sync = () => (document.hidden ? log.stop("hidden") : log.start());

  function toggle() {
    held = held ? null : { rows: log.rows, count: log.count };
    repaint();
  }

  document.addEventListener("visibilitychange", sync);
  return {
    title: "Events",
    section: "events",
    load: sync,
    // The server's own subscription comes back by itself after an outage of the broker, and says nothing of it.
    failed: () => log.stop("disconnected"),

    draw() {
      const rows = held?.rows ?? log.rows;
      const status = held ? "paused" : log.isLive ? "live" : "connecting";
      const kinds = Object.entries(KINDS).map(([key, [label]]) => [key, label]);
      return [
        header(
          ["Events", badge(status, status === "live" ? "success" : "revoked")],
          held
            ? `${counted(log.count - held.count, "new event")} since you paused`
            : `The newest ${KEPT} since this page opened`,
          select("Kind of event", kind, kinds, choose("kind")),
          select("Task", task ?? "", taskChoices(task, rows), choose("task")),
          queueSelect(shared.queues, queue, choose("queue")),
          button(held ? "Resume" : "Pause", toggle),
        ),
        h(
          "section.card.dense",
          rows.length
            ? table(COLUMNS, rows, (row) => row.serial)
            : empty("events", "Nothing yet", "Events appear here as they happen."),
        ),
      ];
    },

    close() {
      document.removeEventListener("visibilitychange", sync);
      log.stop("disconnected");
    },
  };
}

function taskChoices(chosen, rows) {
  const known = [...knownTasks(), ...rows.map((row) => row.task)];
  const names = [...new Set([...known, chosen].filter(Boolean))].sort();
  return [["", "All tasks"], ...names.map((name) => [name, name])];
}

function gapText({ gap, time, until, skipped }) {
  if (skipped) return `${counted(skipped, "event")} came too fast to show`;
  return `Events from ${clock(time)} ${until ? `to ${clock(until)}` : "on"} are missing, because ${GAPS[gap]}`;
}

function detail({ id, data }) {
  if (id == null) return data.concurrency ? `${data.running} of ${data.concurrency} busy` : "";
  const parts = [
    data.error_type,
    data.runtime && duration(data.runtime),
    data.delay && `again in ${duration(data.delay)}`,
    data.progress != null && inline(data.progress),
    data.dead_letter_queue && "dead-lettered",
  ];
  return parts.filter(Boolean).join(" · ");
}

const kindBadge = ({ type }) => badge(words(type.replace(/^task_/, "")), TONES[type] ?? "revoked");

const COLUMNS = [
  ["Time", (row) => h("span.muted", clock(row.time)), "time"],
  ["Event", (row) => (row.gap ? badge("gap", "retry") : kindBadge(row))],
  ["Queue", (row) => row.queue ?? "–"],
  ["Task", (row) => (row.task ? h("a.name", { href: link("events", { task: row.task }) }, row.task) : "–"), "lead"],
  ["Job", (row) => (row.id == null ? "–" : jobLink(row))],
  ["Detail", (row) => (row.gap ? gapText(row) : h("span.clip", detail(row))), "wide"],
  ["Worker", (row) => h("span.muted", row.worker ?? "–"), "time"],
];
