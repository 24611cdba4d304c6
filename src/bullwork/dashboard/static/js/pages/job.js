import { jobActions } from "../actions.js";
import { get, link } from "../api.js";
import { h } from "../dom.js";
import { absolute, counted, duration, now, relative, stamp, when, words } from "../format.js";
import { errorDetail, openHistory } from "../history.js";
import { highlighted, valueCard } from "../json.js";
import { optionCards } from "../options.js";
import { badge, card, empty, header, notice, progress } from "../parts.js";
import { awaited, hasLostItsWorker, jobBadges, waitNotices } from "../waiting.js";
import { expiredRun } from "./schedules.js";

export function open({ id, queue, schedule }) {
  const history = openHistory();
  let job;
  let choices;

  return {
    title: "Job",
    section: "jobs",
    notFound: () => expiredRun(schedule),

    async load(isPoll) {
      if (isPoll && ["success", "revoked"].includes(job?.state)) return;
      try {
        const found = await get("job", { id, queue });
        await history.load(found);
        job = found;
        queue = job.queue;
        this.title = job.task;
        this.isCostly = job.shortened.length > 0 || history.isLong();
      } catch (error) {
        if (error.code !== "ambiguous") throw error;
        choices = error.reply.queues;
      }
    },

    draw() {
      if (!job) {
        const links = choices.map((name) => h("a.block", { href: link("job", { id, queue: name }) }, name));
        return [header("Job"), h("div.card", empty("search", `Several queues have a job ${id}`, links))];
      }
      const home = h("a", { href: link("jobs", { queue: job.queue, state: job.state }) }, job.queue);
      return [
        header(
          [job.task, jobBadges(job), job.dead_letter_queue && badge("dead letter", "revoked")],
          [h("span.mono", job.id), " in ", home],
          jobActions(job, { follow: true }),
        ),
        job.error && notice(job.state, h("span.message", h("strong", job.error.type), `: ${job.error.message}`)),
        waitNotices(job),
        history.notice(job),
        h(
          "div.job",
          { "data-key": "job" },
          h(
            "div.column",
            valueCard("Data", job.data, job.shortened.includes("data")),
            job.state === "success" && valueCard("Result", job.value, job.shortened.includes("value")),
            history.card(job),
            card("Timeline", h("ol.timeline", timeline(job))),
            job.logs.length > 0 &&
              card(
                "Log",
                h(
                  "ol.log.mono",
                  { tabindex: 0 },
                  job.logs.map((line) => h("li", line)),
                ),
                h("span.muted", counted(job.logs.length, "line")),
              ),
          ),
          h("div.column", job.progress != null && progressCard(job), card("Details", facts(job)), optionCards(job)),
        ),
      ];
    },
  };
}

function progressCard(job) {
  const isObject = typeof job.progress === "object";
  const bar = progress(job.progress);
  const hasBar = bar.matches(".progress");
  return card("Progress", [
    hasBar && h("div.padded", bar),
    (isObject || !hasBar) && highlighted(job.progress),
  ]);
}

function facts(job) {
  const rows = [
    ["Workflow", job.workflow && h("a", { href: link("workflow", { id: job.workflow }) }, "Show the graph")],
    ["Worker", job.worker && h("a", { href: link("workers") }, job.worker)],
    ["Reason", job.reason && words(job.reason)],
    ["Enqueued", when(job.enqueued_at)],
    ["Due", job.eta && !awaited(job) && ["scheduled", "retry"].includes(job.state) && when(job.eta)],
    ["Started", job.started_at && when(job.started_at)],
    ["Finished", job.finished_at && when(job.finished_at)],
    ["Expires", job.expires_at && when(job.expires_at)],
    ["Priority", job.priority],
    ["Retries", job.retries],
    ["Redeliveries", job.redeliveries],
    ["Requeues", job.requeues],
  ];
  return h(
    "dl.facts",
    rows.filter(([, value]) => value || value === 0).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

function timeline(job) {
  const step = (key, tone, title, time, note, detail) =>
    h(
      "li",
      { class: tone, "data-key": key },
      h(
        "div.step",
        h("strong", title),
        note && h("span.muted", note),
        time && h("time", { title: absolute(time) }, stamp(time)),
      ),
      detail,
    );
  const took = ({ started_at: start, finished_at: end }) => start && end && `after ${duration(end - start)}`;
  const { attempts, state, error } = job;
  const last = attempts.at(-1);
  // The error that ended the job is usually that of its last attempt.
  const isRepeated = state === "failure" && last?.type === error?.type && last?.message === error?.message;
  // Only the newest attempts are stored.
  const first = Math.max(job.retries + (isRepeated ? 1 : 0) - attempts.length, 0) + 1;
  const failed = attempts.map((attempt, index) =>
    step(
      `attempt ${first + index}`,
      isRepeated && attempt === last ? "failure" : "retry",
      `Attempt ${first + index} failed`,
      attempt.finished_at,
      [took(attempt), attempt.worker && `on ${attempt.worker}`].filter(Boolean).join(" "),
      errorDetail(attempt, attempt === last && state !== "success"),
    ),
  );
  const ending = {
    pending: () => ["Pending"],
    scheduled: () => (awaited(job) ? ["Waiting", null, `for ${awaited(job)}`] : ["Scheduled", job.eta, `due ${relative(job.eta)}`]),
    retry: () => ["Will retry", job.eta, job.eta && relative(job.eta)],
    started: () =>
      hasLostItsWorker(job)
        ? ["Started", job.started_at, "on a worker that is now lost"]
        : ["Running", job.started_at, job.started_at && `for ${duration(now() - job.started_at)}`],
    success: () => ["Succeeded", job.finished_at, took(job)],
    revoked: () => ["Revoked", job.finished_at, error?.message],
    failure: () => [
      job.dead_letter_queue ? "Dead-lettered" : "Failed",
      job.finished_at,
      job.reason && words(job.reason),
      error && !isRepeated && errorDetail(error, true),
    ],
  };
  return [step("enqueued", "pending", "Enqueued", job.enqueued_at), failed, step(state, state, ...ending[state]())];
}
