// Says when a job is not doing what its stored state suggests.

import { h } from "./dom.js";
import { now, relative } from "./format.js";
import { badge, notice, stateBadge } from "./parts.js";
import { shared } from "./state.js";

// The list of workers is read before the job. If the job started this recently, its worker may not be listed yet.
const JUST_STARTED = 5;
const TONES = {
  no_worker: "failure",
  unknown_task: "failure",
  worker_lost: "failure",
  paused: "retry",
  stopping: "retry",
};

export function hasLostItsWorker(job) {
  if (job.why_waiting) return job.why_waiting.some(({ kind }) => kind === "worker_lost");
  const isMissing = Boolean(job.holder) && !shared.workers.some((worker) => worker.holder === job.holder);
  return isMissing && now() - job.started_at > JUST_STARTED;
}

// What a scheduled job waits for, if that is not a time. The `eta` of a wait for a signal is only its timeout.
export function awaited({ state, eta, waiting_for: wait }) {
  if (wait?.kind === "signal") return `the signal ${wait.name}`;
  if (wait?.kind === "child") return "its child";
  return state === "scheduled" && !eta ? "its turn" : null;
}

export const stopBadge = (job) => job.stop_requested && badge("asked to stop", "retry");

export const jobBadges = (job) => [
  hasLostItsWorker(job) ? badge("worker lost", "failure") : stateBadge(job.state),
  stopBadge(job),
];

// A durable job's own wait is shown with its history.
export const waitNotices = (job) =>
  job.why_waiting
    .filter(({ kind }) => kind !== "durable")
    .map(({ kind, text, until }) =>
      notice(TONES[kind] ?? "", h("span", `Waiting for ${text}${until > now() ? `, ${relative(until)}` : ""}.`)),
    );
