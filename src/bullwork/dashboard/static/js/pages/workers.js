import { action } from "../actions.js";
import { get, link, post } from "../api.js";
import { h } from "../dom.js";
import { counted, now, number, span, sum, when } from "../format.js";
import { badge, card, empty, header, jobLink, meter, notice, progress, table } from "../parts.js";
import { stopBadge } from "../waiting.js";

const MOST_SHOWN = 8;
const LONGEST_SHOWN = 10;
// A worker confirms only with its next heartbeat. Its button stays until then, since the request can be lost.
const askedToDrain = new Set();

export function open() {
  let reply;

  return {
    title: "Workers",
    section: "workers",

    async load() {
      reply = await get("workers", { jobs: true });
    },

    draw() {
      const { workers, jobs, partial } = reply;
      const held = (worker) => jobs?.filter((job) => job.holder === worker.holder) ?? [];
      // A complete listing is newer than the worker's last heartbeat.
      const busy = (worker) => (partial ? Math.max(worker.running, held(worker).length) : held(worker).length);
      const slots = sum(workers, (worker) => worker.concurrency);
      return [
        header(
          "Workers",
          workers.length > 0 &&
            `${counted(workers.length, "worker")} · ${number(sum(workers, busy))} of ${counted(slots, "slot")} busy`,
        ),
        !jobs &&
          workers.length > 0 &&
          notice("", "This set-up has no store, so each worker shows only how many it is running."),
        workers.length
          ? h(
              "div.workers",
              { "data-key": "workers" },
              workers.map((worker) => workerCard(worker, held(worker), busy(worker))),
            )
          : h(
              "div.card",
              empty(
                "workers",
                "No workers are running",
                "Start one with ",
                h("code", "bullwork worker tasks:app"),
                ". Node’s workers do not check in, so they are not listed.",
              ),
            ),
        jobs?.length > 0 &&
          card(
            "Longest running",
            longestRunning(jobs.slice(0, LONGEST_SHOWN), workers),
            h("span.muted", "The oldest of all queues"),
          ),
      ];
    },
  };
}

const runningFor = (job) => (job.started_at ? span(now() - job.started_at) : "");

function longestRunning(jobs, workers) {
  const workerOf = ({ holder }) =>
    holder ? (workers.find((each) => each.holder === holder)?.id ?? badge("worker lost", "failure")) : "Node";
  const columns = [
    ["Task", (job) => [h("span.name", job.task), stopBadge(job)], "lead"],
    ["Job", (job) => jobLink(job), "wide"],
    ["Queue", (job) => job.queue],
    ["Worker", workerOf],
    ["Progress", (job) => progress(job.progress), "wide"],
    ["Started", (job) => when(job.started_at), "figure"],
  ];
  return table(columns, jobs, (job) => `${job.queue} ${job.id}`);
}

function workerCard(worker, jobs, busy) {
  const { id, holder, counters, concurrency } = worker;
  const drain = action("Drain", id, {
    tone: "danger",
    ask: {
      title: `Drain ${id}?`,
      text: "It takes no more jobs, finishes those it is running, and stops. Under bullwork worker, jobs that outlast its --shutdown-timeout go back to their queues.",
    },
    async run() {
      await post("worker/drain", { id: holder });
      askedToDrain.add(holder);
      return `Asked ${id} to drain.`;
    },
  });
  const status = worker.draining ? "draining" : askedToDrain.has(holder) && "asked to drain";
  const fact = (name, value) => h("div", h("dt", name), h("dd", value));
  return h(
    "section.card.worker",
    { "data-key": holder },
    h("header", h("h2", id, status && badge(status, "retry")), !worker.draining && drain),
    h(
      "p.about",
      worker.queues.map((queue) => h("a.chip", { href: link("jobs", { queue, state: "started" }) }, queue)),
      h("span.muted", `${worker.host} · pid ${worker.pid} · up ${span(now() - worker.started_at)}`),
    ),
    h(
      "dl.counters",
      fact("Succeeded", number(counters.success ?? 0)),
      fact("Retried", number(counters.retry ?? 0)),
      fact("Failed", number(counters.failure ?? 0)),
      fact("Heartbeat", when(worker.seen_at)),
    ),
    h("div.slots", meter(busy, concurrency, "Busy slots"), h("span", `${number(busy)} of ${number(concurrency)} busy`)),
    running(jobs, busy),
  );
}

function running(jobs, total) {
  const shown = jobs.slice(0, MOST_SHOWN);
  const row = (job) =>
    h(
      "li",
      { "data-key": `${job.queue} ${job.id}` },
      h("a.clip", { href: link("job", { id: job.id, queue: job.queue }), title: job.id }, job.task),
      stopBadge(job),
      progress(job.progress),
      h("span.muted", runningFor(job)),
    );
  const more = total - shown.length;
  return h(
    "ul.running",
    shown.map(row),
    shown.length > 0 && more > 0 && h("li.muted", `and ${number(more)} more`),
    !total && h("li.muted", "Idle"),
  );
}
