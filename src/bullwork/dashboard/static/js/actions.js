// The buttons that change something. A read-only dashboard shows none of them.

import { link, post } from "./api.js";
import { confirm, toast } from "./dialogs.js";
import { counted, sum } from "./format.js";
import { button, jobLink } from "./parts.js";
import { go, shared } from "./state.js";

const underWay = new Set();

// `run` returns what the toast says. A second click does nothing until the first has finished.
export function action(label, about, { ask, run, tone }) {
  if (shared.meta.read_only) return null;
  const name = `${label} ${about}`;
  const onclick = async ({ currentTarget }) => {
    if (underWay.has(name) || (ask && !(await confirm({ verb: label, ...ask })))) return;
    underWay.add(name);
    currentTarget.ariaDisabled = "true";
    try {
      toast(await run());
    } catch (error) {
      toast(error.message, true);
    }
    await shared.refresh();
    underWay.delete(name);
    currentTarget.ariaDisabled = null;
  };
  const isBusy = underWay.has(name) && "true";
  return button(label, onclick, { class: tone, "aria-label": name, "aria-disabled": isBusy, "data-key": label });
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
