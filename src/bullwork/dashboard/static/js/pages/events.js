// Workers build events only while someone listens, so this is the one page that subscribes.

import { address, link } from "../api.js";
import { h } from "../dom.js";
import { clock, counted, duration, inline, words } from "../format.js";
import { badge, button, empty, header, queueSelect, select, table } from "../parts.js";
import { go, shared } from "../state.js";

const KEPT = 200;
// A server that is stopping waits for open streams, so each one ends soon and the browser opens the next.
const STREAM_SECONDS = 20;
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

export function open({ queue, kind = "outcomes" }, repaint) {
  let events = [];
  let source = null;
  let [serial, skipped, isPaused, isPaintDue] = [0, 0, false, false];

  function paintSoon() {
    if (isPaintDue) return;
    isPaintDue = true;
    requestAnimationFrame(() => {
      isPaintDue = false;
      repaint();
    });
  }

  function sync() {
    if (isPaused || document.hidden) {
      source?.close();
    } else if (!source || source.readyState === EventSource.CLOSED) {
      source = new EventSource(address("events", { queue, type: KINDS[kind]?.[1], seconds: STREAM_SECONDS }));
      source.addEventListener("ready", paintSoon);
      source.addEventListener("skipped", ({ data }) => (skipped += JSON.parse(data).count));
      source.onmessage = ({ data }) => {
        events = [{ ...JSON.parse(data), serial: serial++ }, ...events.slice(0, KEPT - 1)];
        paintSoon();
      };
    }
  }

  function toggle() {
    isPaused = !isPaused;
    sync();
    repaint();
  }

  document.addEventListener("visibilitychange", sync);
  return {
    title: "Events",
    section: "events",
    load: sync,

    draw() {
      const isLive = source?.readyState === EventSource.OPEN;
      const kinds = Object.entries(KINDS).map(([key, [label]]) => [key, label]);
      return [
        header(
          ["Events", isLive ? badge("live", "success") : badge(isPaused ? "paused" : "connecting", "revoked")],
          `The newest ${KEPT} since this page opened${skipped ? `; ${counted(skipped, "event")} came too fast to show` : ""}`,
          select("Kind of event", kind, kinds, (key) => go(link("events", { queue, kind: key }))),
          queueSelect(shared.queues, queue, (name) => go(link("events", { queue: name, kind }))),
          button(isPaused ? "Resume" : "Pause", toggle),
        ),
        h(
          "section.card.dense",
          events.length
            ? table(COLUMNS, events, (event) => event.serial)
            : empty("events", "Nothing yet", "Events appear here as they happen."),
        ),
      ];
    },

    close() {
      document.removeEventListener("visibilitychange", sync);
      source?.close();
    },
  };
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

const COLUMNS = [
  ["Time", (event) => h("span.muted", clock(event.time)), "time"],
  ["Event", (event) => badge(words(event.type.replace(/^task_/, "")), TONES[event.type] ?? "revoked")],
  ["Queue", (event) => event.queue ?? "–"],
  [
    "Task",
    (event) =>
      event.id == null
        ? "–"
        : h("a.name", { href: link("job", { id: event.id, queue: event.queue }), title: event.id }, event.task),
    "lead",
  ],
  ["Detail", (event) => h("span.clip", detail(event)), "wide"],
  ["Worker", (event) => h("span.muted", event.worker ?? "–"), "time"],
];
