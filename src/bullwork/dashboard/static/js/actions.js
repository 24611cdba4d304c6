// The buttons that change something. A read-only dashboard shows none of them.

import { get, link, post } from "./api.js";
import { confirm, firstClick, toast } from "./dialogs.js";
import { counted } from "./format.js";
import { button, jobLink } from "./parts.js";
import { go, shared } from "./state.js";
import { awaited } from "./waiting.js";

// Longer than the gap between the clicks of a double click, or the taps of a double tap.
const SETTLE_MS = 500;
const underWay = new Set();
let settling = 0;

const isBusy = (name) => settling > 0 || underWay.has(name);

function markBusy() {
  for (const each of document.querySelectorAll("[data-action]")) each.ariaDisabled = isBusy(each.ariaLabel) || null;
}

// An action can put another button under the pointer: the next row's, or Resume in place of Pause.
function settle() {
  settling++;
  markBusy();
  setTimeout(() => {
    settling--;
    markBusy();
  }, SETTLE_MS);
}

// `ask` is what to confirm, or an async function that gives it. `run` gets that, and returns what the toast says.
// Both are captured at the click, so a refresh behind the dialog does not change what is acted on.
export function action(label, about, { ask, run, tone }) {
  if (shared.meta.read_only) return null;
  const name = `${label} ${about}`;
  const onclick = firstClick(async () => {
    if (isBusy(name)) return;
    underWay.add(name);
    try {
      const question = typeof ask === "function" ? await ask() : ask;
      if (question && !(await confirm({ verb: label, ...question }))) return;
      settle();
      toast(await run(question));
      await shared.refresh();
    } catch (error) {
      toast(error.message, true);
      await shared.refresh();
    } finally {
      underWay.delete(name);
      markBusy();
    }
  });
  return button(label, onclick, {
    class: tone,
    "aria-label": name,
    "aria-disabled": isBusy(name) && "true",
    "data-key": label,
    "data-action": true,
  });
}

export const WORKFLOW_LOSS =
  "A workflow that failed at a deleted step can never be resumed. It is deleted too, with its results, " +
  "once it has no other dead letter and nothing left to run.";

// `follow` is for the job's own page, which also offers to delete it, and moves on to where the action leads.
export function jobActions(job, { follow = false } = {}) {
  const { id, queue, state, enqueued_at, finished_at, eta, retries } = job;
  // The server refuses if the job is no longer as it is shown here.
  const call = (path) => post(`job/${path}`, { id, queue, seen: { state, enqueued_at, finished_at, eta, retries } });
  const [about, named, isRunning] = [`job ${id}`, `${job.task} (${id})`, state === "started"];
  const runNow = action("Run now", about, {
    run: () => call("run-now").then(() => "The job is at the front of its queue."),
  });
  const revoke = action("Revoke", about, {
    tone: "danger",
    ask: {
      title: "Revoke this job?",
      text: [
        `${named} ${isRunning ? "is running, and will be asked to stop" : "will not run"}.`,
        job.workflow && "It is a step of a workflow, so the steps that need its result will not run either.",
      ],
    },
    run: () => call("revoke").then(() => (isRunning ? "A stop was asked for. The job may run on." : "Revoked.")),
  });
  const retry = action("Retry", about, { run: () => call("retry").then(() => "The job is back in its queue.") });
  const remove = action("Delete", about, {
    tone: "danger",
    ask: {
      title: "Delete this dead letter?",
      text: [
        `${named} and its data are deleted for good.`,
        job.workflow && `It is a step of workflow ${job.workflow}. ${WORKFLOW_LOSS}`,
      ],
    },
    async run() {
      await call("delete");
      go(link("dead"));
      return "Deleted 1 dead letter.";
    },
  });
  const again = action("Run again", about, {
    ask: {
      title: "Run this job again?",
      text: `This enqueues a new ${job.task} job with the same data and options.`,
      danger: false,
    },
    async run() {
      const copy = await call("run-again");
      if (follow) go(link("job", copy));
      return ["Enqueued as ", jobLink(copy)];
    },
  });
  if (awaited(job) || job.why_waiting?.some(({ kind }) => kind === "limit")) return [revoke];
  if (state === "scheduled" || state === "retry") return [runNow, revoke];
  if (state === "pending" || isRunning) return [revoke];
  if (job.dead_letter_queue) return [retry, follow && remove];
  // A workflow would never get the result of a copy of its step.
  return job.workflow ? [] : [again];
}

export function queueActions({ name, paused }, suffix = "") {
  const call = (path, more) => post(`queue/${path}`, { queue: name, ...more });
  return [
    paused
      ? action(`Resume${suffix}`, name, { run: () => call("resume").then(() => `Resumed ${name}.`) })
      : action(`Pause${suffix}`, name, {
          run: () => call("pause").then(() => `Paused ${name}. Running jobs will finish.`),
        }),
    action(`Purge${suffix}`, name, {
      tone: "danger",
      async ask() {
        const seen = await get("queue/backlog", { queue: name });
        const later = shared.meta.has_store ? ", and so do jobs that are enqueued from now on" : "";
        const text = [
          `This deletes the ${counted(seen.waiting, "job")} now pending, scheduled or retrying, for good.`,
          `Running jobs and dead letters stay${later}.`,
        ];
        return { title: `Purge ${name}?`, text, seen };
      },
      run: ({ seen }) => call("purge", { seen }).then((reply) => `Purged ${counted(reply.count, "job")} from ${name}.`),
    }),
  ];
}
