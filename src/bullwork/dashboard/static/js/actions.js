// The buttons that change something. A read-only dashboard shows none of them.

import { link, post } from "./api.js";
import { confirm, firstClick, toast } from "./dialogs.js";
import { counted, sum } from "./format.js";
import { button, jobLink } from "./parts.js";
import { go, shared } from "./state.js";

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
// Both are those of the moment of the click, so a refresh behind the dialog does not change what is acted on.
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

export function jobActions(job, { follow = false } = {}) {
  const target = { id: job.id, queue: job.queue };
  const about = `job ${job.id}`;
  const runNow = action("Run now", about, {
    run: () => post("job/run-now", target).then(() => "The job is at the front of its queue."),
  });
  const revoke = action("Revoke", about, {
    tone: "danger",
    ask: {
      title: "Revoke this job?",
      text: `${job.task} (${job.id}) ${job.state === "started" ? "is running, and will be told to stop" : "will never run"}.`,
    },
    run: () => post("job/revoke", target).then(() => "Revoked."),
  });
  if (job.state === "scheduled" || job.state === "retry") return [runNow, revoke];
  if (job.state === "pending" || job.state === "started") return [revoke];
  if (job.dead_letter_queue) {
    return [
      action("Retry", about, { run: () => post("job/retry", target).then(() => "The job is back in its queue.") }),
    ];
  }
  if (job.reason === "skipped") return [];
  const again = action("Run again", about, {
    ask: {
      title: "Run this job again?",
      text: `This enqueues a new ${job.task} job with the same data.`,
      danger: false,
    },
    async run() {
      const copy = await post("job/retry", target);
      if (follow) go(link("job", copy));
      return ["Enqueued as ", jobLink(copy)];
    },
  });
  return [again];
}

export function queueActions({ name, paused, counts }, suffix = "") {
  const waiting = sum(["pending", "scheduled", "retry"], (state) => counts[state]);
  const call = (path) => post(`queue/${path}`, { queue: name });
  return [
    paused
      ? action(`Resume${suffix}`, name, { run: () => call("resume").then(() => `Resumed ${name}.`) })
      : action(`Pause${suffix}`, name, {
          run: () => call("pause").then(() => `Paused ${name}. Running jobs will finish.`),
        }),
    action(`Purge${suffix}`, name, {
      tone: "danger",
      ask: {
        title: `Purge ${name}?`,
        text: `This deletes every pending, scheduled and retrying job for good (${counted(waiting, "job")} at the moment). Running jobs and dead letters stay.`,
      },
      run: () => call("purge").then((reply) => `Purged ${counted(reply.count, "job")} from ${name}.`),
    }),
  ];
}
