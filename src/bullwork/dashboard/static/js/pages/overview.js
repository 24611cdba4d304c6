import { queueActions } from "../actions.js";
import { get, link } from "../api.js";
import { Chart } from "../chart.js";
import { h } from "../dom.js";
import { compact, counted, duration, now, number, percent, span, sum } from "../format.js";
import { badge, card, count, empty, header, meter, notice, queueSelect, select, table } from "../parts.js";
import { go, shared } from "../state.js";

const WINDOWS = { hour: "Last hour", day: "Last day" };
const LONG_WAIT = 300;
const MOST_CONCERNS = 6;
// The newest point is still filling, and says little until it covers this many seconds.
const SETTLED = 10;
const ORDERS = {
  runs: ["Most runs", (task) => task.runs],
  failures: ["Highest failure rate", (task) => task.failure_rate],
  slowest: ["Slowest", (task) => task.run?.p95 ?? 0],
};
const WHOLE_STEPS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7].flatMap((power) => [power, 2 * power, 5 * power]);
const TIME_STEPS = [
  0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 60, 120, 300, 600, 900, 3600, 7200, 21_600,
  86_400, 604_800, 2_592_000,
];

const ALERTS = {
  no_worker: ["failure", (queue) => link("jobs", { queue, state: "started,pending,retry" })],
  failing: ["failure", (queue, task) => link("jobs", { queue, task, retried: true })],
  dead_letters: ["failure", (queue) => link("dead", { queue })],
  paused: ["retry", (queue) => link("jobs", { queue, state: "pending" })],
  long_wait: ["retry", (queue) => link("jobs", { queue, state: "pending" })],
};

const finished = (point) => point.success + point.failure;

const CHARTS = [
  {
    title: "Throughput",
    series: [{ label: "jobs a minute", tone: "accent", fill: true, pick: (point) => 60 * point.throughput }],
    format: compact,
    headline: (points) => [number(sum(points, finished)), "finished"],
  },
  {
    title: "Failures",
    series: [
      { label: "retried", tone: "amber-mark", pick: (point) => point.retry },
      { label: "failed", tone: "red-mark", pick: (point) => point.failure },
    ],
    format: compact,
    bars: true,
    steps: WHOLE_STEPS,
    headline(points) {
      const failed = sum(points, (point) => point.failure);
      return [
        number(failed),
        failed ? `failed for good, ${percent(failed / sum(points, finished))}` : "failed for good",
      ];
    },
  },
  {
    title: "Waiting time",
    series: [
      { label: "p95", tone: "violet", fill: true, pick: (point) => point.wait?.p95 ?? null },
      { label: "median", tone: "teal", pick: (point) => point.wait?.p50 ?? null },
    ],
    format: duration,
    steps: TIME_STEPS,
    headline(points) {
      const measured = points.filter((point) => point.wait);
      const latest = measured.findLast((point) => point.seconds >= SETTLED) ?? measured[0];
      return latest ? [duration(latest.wait.p95), "latest p95"] : ["–", "no job started"];
    },
  },
];

export function open(params) {
  const { queue, window = "hour", order = "runs" } = params;
  const withParams = (changes) => link("", { ...params, ...changes });
  const charts = [];
  let stats;

  return {
    title: "Overview",
    section: "",
    showsAlerts: true,

    async load() {
      stats = shared.meta.has_store ? await get("stats", { window, queue }) : null;
      // A few seconds make no rate, and would end every chart with a cliff or a spike.
      if (stats?.points.at(-1).seconds < SETTLED) {
        const [before, last] = stats.points.slice(-2);
        last.throughput = (finished(before) + finished(last)) / (before.seconds + last.seconds);
      }
    },

    draw() {
      const queues = shared.queues.filter((each) => !queue || each.name === queue);
      const windows = Object.entries(WINDOWS).map(([key, label]) =>
        h("a", { href: withParams({ window: key }), "aria-current": key === window && "true" }, label),
      );
      const filter = queueSelect(shared.queues, queue, (name) => go(withParams({ queue: name })));
      if (!shared.queues.length) return [header("Overview"), leftOut(), h("div.card", nothingYet())];
      const orders = Object.entries(ORDERS).map(([key, [label]]) => [key, label]);
      return [
        header("Overview", summary(queues), filter, stats && h("div.segments", windows)),
        h("div.concerns", { "data-key": "concerns" }, concerns(queue)),
        stats
          ? h(
              "div.charts",
              { "data-key": "charts" },
              CHARTS.map((chart) => chartCard(chart, stats.points)),
            )
          : notice("", "Charts and task statistics need a store. Give the app one with results= or --results."),
        card("Queues", queueTable(queues)),
        leftOut(),
        stats &&
          card(
            "Tasks",
            taskTable(stats, (ORDERS[order] ?? ORDERS.runs)[1], window, queue),
            select("Order of tasks", order, orders, (key) => go(withParams({ order: key }))),
          ),
      ];
    },

    drawn() {
      document.querySelectorAll(".plot").forEach((box, index) => {
        if (charts[index]?.box !== box) {
          charts[index]?.close();
          charts[index] = new Chart(box, CHARTS[index]);
        }
        const values = CHARTS[index].series.map(({ pick }) => stats.points.map(pick));
        charts[index].show(
          stats.points.map((point) => point.start),
          values,
        );
      });
    },

    close: () => charts.forEach((chart) => chart.close()),
  };
}

const workersOf = (queue) => shared.workers.filter((worker) => worker.queues.includes(queue.name));
const age = (queue) => (queue.waiting_since ? now() - queue.waiting_since : 0);
const jobsLink = (queue, state) => link("jobs", { queue, state });
// The store counts such a queue's jobs as started until another worker comes to take them back.
const isAbandoned = (queue) =>
  !workersOf(queue).length && shared.alerts.some((alert) => alert.kind === "no_worker" && alert.queue === queue.name);

function summary(queues) {
  const pending = number(sum(queues, (queue) => queue.counts.pending));
  const workers = new Set(queues.flatMap(workersOf)).size;
  const running = number(sum(queues, (queue) => (isAbandoned(queue) ? 0 : queue.counts.started)));
  return `${pending} pending · ${running} running · ${counted(workers, "worker")}`;
}

function nothingYet() {
  return empty(
    "overview",
    "No queues yet",
    `Nothing has been enqueued in the namespace “${shared.meta.namespace}”. Send a job, and start a worker with `,
    h("code", "bullwork worker tasks:app"),
    ". If you expected jobs here, check the broker’s URL and the namespace.",
  );
}

function leftOut() {
  const names = shared.unusable.slice(0, 10).map((name) => JSON.stringify(name.slice(0, 60)));
  const text = `Not shown: ${counted(shared.unusable.length, "queue")} whose name bullwork cannot use`;
  return names.length > 0 && notice("", h("span", `${text} (${names.join(", ")}).`));
}

// What someone on call should look at first.
function concerns(chosen) {
  const found = shared.alerts
    .filter((alert) => !chosen || alert.queue === chosen)
    .map(({ kind, queue, task, text }) => {
      const [tone, target] = ALERTS[kind];
      return [tone, target(queue, task), h("strong", task ?? queue), ` ${text}`];
    });
  const concern = ([tone, href, ...text]) => h("a.concern", { href, class: tone }, h("span", text));
  const more = found.length - MOST_CONCERNS;
  return [found.slice(0, MOST_CONCERNS).map(concern), more > 0 && h("span.muted", `and ${number(more)} more`)];
}

function chartCard({ title, series, headline }, points) {
  const [figure, caption] = headline(points);
  return h(
    "section.card.chart",
    h(
      "header",
      h("h2", title),
      h(
        "div.legend",
        series.map(({ label, tone }) => h("span.swatch", { class: tone }, label)),
      ),
    ),
    h("p.figure", h("b", figure), caption),
    h("div.plot", { "data-keep": true, role: "img", "aria-label": `${title} over time` }),
  );
}

function queueTable(queues) {
  const state = (title, name) => [title, (queue) => count(queue.counts[name], jobsLink(queue.name, name)), "figure"];
  const name = (queue) => [
    h("a.name", { href: jobsLink(queue.name) }, queue.name),
    queue.paused && badge("paused", "retry"),
  ];
  const oldest = (queue) =>
    queue.waiting_since ? h("span", { class: age(queue) > LONG_WAIT ? "late" : null }, span(age(queue))) : count(null);
  const running = (queue) =>
    queue.counts.started && isAbandoned(queue)
      ? h("a.count.bad", { href: jobsLink(queue.name, "started") }, `${number(queue.counts.started)} stalled`)
      : count(queue.counts.started, jobsLink(queue.name, "started"));
  const columns = [
    ["Queue", name, "lead"],
    state("Pending", "pending"),
    ["Oldest", oldest, "figure"],
    ["Running", running, "figure"],
    state("Scheduled", "scheduled"),
    state("Retrying", "retry"),
    state("Succeeded", "success"),
    ["Dead", (queue) => count(queue.dead_letters, link("dead", { queue: queue.name }), "bad"), "figure"],
    ["Workers", (queue) => count(workersOf(queue).length, link("workers")), "figure"],
    ["", queueActions, "actions"],
  ];
  return table(columns, queues, (queue) => queue.name);
}

function taskTable({ tasks, tasks_since }, weigh, window, queue) {
  if (!tasks.length)
    return empty(
      "jobs",
      `No runs in the last ${window}`,
      "Figures appear a few seconds after a worker finishes a job. Runs on Node’s workers are not counted.",
    );
  const since = new Date(tasks_since * 1000).toISOString();
  const listed = ({ task }, filters) =>
    link("jobs", { queue, task: task.startsWith("(") ? null : task, since, ...filters });
  const runTime = (name) => [`Run ${name}`, (task) => duration(task.run?.[name]), "figure"];
  const rate = ({ failure_rate: share }) =>
    h("span.rate", meter(share, 1, "Failure rate", share >= 0.1 ? "failure" : "retry"), h("span", percent(share)));
  const columns = [
    ["Task", (task) => h("a.name", { href: listed(task) }, task.task), "lead"],
    ["Runs", (task) => number(task.runs), "figure"],
    ["Retried", (task) => count(task.retry, listed(task, { retried: true })), "figure"],
    ["Failed", (task) => count(task.failure, listed(task, { state: "failure" }), "bad"), "figure"],
    ["Failure rate", rate, "figure"],
    ...["p50", "p95", "p99"].map(runTime),
    ["Wait p95", (task) => duration(task.wait?.p95), "figure"],
  ];
  return table(
    columns,
    tasks.toSorted((a, b) => weigh(b) - weigh(a)),
    (task) => task.task,
  );
}
