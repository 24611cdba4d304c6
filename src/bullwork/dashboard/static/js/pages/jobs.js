import { jobActions, queueActions } from "../actions.js";
import { get, link } from "../api.js";
import { h } from "../dom.js";
import { compact, counted, duration, inline, number, when, words } from "../format.js";
import {
  STATES,
  badge,
  button,
  empty,
  header,
  heldNote,
  isPointingAtRows,
  jobLink,
  progress,
  queueSelect,
  stateName,
  table,
} from "../parts.js";
import { go, shared } from "../state.js";

const label = (state) => stateName(state).replace(/./, (first) => first.toUpperCase());
// With no state chosen, the first of these that has jobs.
const PREFERRED = ["pending", "started", "retry", "success", "failure", "scheduled", "revoked"];
const PAGE_SIZE = 50;
// One search for a rare task makes at most this many calls.
const MOST_CALLS = 10;
// The cursor of the page before each page that was reached from here.
const earlier = new Map();

export function open(params) {
  let { queue, state } = params;
  const { task, cursor } = params;
  const here = (changes) => link("jobs", { queue, state, task, ...changes });
  const status = () => shared.queues.find((each) => each.name === queue);
  let page;
  let isHeld = false;

  return {
    title: "Jobs",
    section: "jobs",

    async load(isPoll) {
      isHeld = isPoll && isPointingAtRows();
      // A long search is not repeated by itself.
      if (isHeld || (isPoll && page.searched)) return;
      const busiest = shared.queues.find((each) =>
        state ? each.counts[state] : each.name === shared.meta.default_queue,
      );
      queue ??= (busiest ?? shared.queues[0])?.name ?? shared.meta.default_queue;
      state ??= PREFERRED.find((each) => status()?.counts[each]) ?? "pending";
      let found = await get("jobs", { queue, state, task, limit: PAGE_SIZE, cursor });
      for (let calls = 1; !found.jobs.length && found.cursor && calls < MOST_CALLS; calls++) {
        found = {
          ...(await get("jobs", { queue, state, task, limit: PAGE_SIZE, cursor: found.cursor })),
          searched: true,
        };
      }
      page = found;
      // The server ends a page early when its jobs are large, or rare.
      this.isCostly = Boolean(page.cursor) && page.jobs.length < PAGE_SIZE;
    },

    draw() {
      const counts = status()?.counts ?? {};
      const tab = (each) =>
        h(
          "a",
          { href: here({ state: each }), "aria-current": each === state && "true", class: counts[each] ? each : null },
          label(each),
          h("span.tally", { title: number(counts[each] ?? 0) }, compact(counts[each] ?? 0)),
        );
      return [
        header(
          ["Jobs", status()?.paused && badge("queue paused", "retry")],
          [
            ["pending", "scheduled", "retry"].includes(state) ? "In the order they will run" : "Newest first",
            page.searched ? " · reload to search again" : heldNote(isHeld),
          ],
          queueSelect(shared.queues, queue, (name) => go(here({ queue: name })), null),
          taskFilter(task, (name) => go(here({ task: name }))),
          status() && queueActions(status(), " queue"),
        ),
        h(
          "section.card",
          h("nav.tabs", { "aria-label": "States" }, STATES.map(tab)),
          page.jobs.length ? table(columns(state), page.jobs, (job) => job.id) : nothing(),
          (cursor || page.cursor) && pager(),
        ),
      ];
    },
  };

  function nothing() {
    const kind = `${stateName(state)} ${task ? `${task} ` : ""}jobs`;
    if (page.cursor)
      return empty("search", "None so far", `The part of ${queue} searched has no ${kind}. Next searches on.`);
    const clear = task && [" ", h("a", { href: here({ task: null }) }, "Show every task")];
    return empty(
      "jobs",
      cursor ? "No more jobs" : "No jobs here",
      `${queue} has no ${cursor ? "more " : ""}${kind}.`,
      clear,
    );
  }

  function pager() {
    const next = () => {
      earlier.set(here({ cursor: page.cursor }), cursor);
      go(here({ cursor: page.cursor }));
      scrollTo(0, 0);
    };
    return h(
      "footer.pager",
      h("span.muted", `${counted(page.jobs.length, "job")} on this page`),
      button("First", () => go(here()), { disabled: !cursor }),
      button("Previous", () => go(here({ cursor: earlier.get(here({ cursor })) })), {
        disabled: !earlier.has(here({ cursor })),
      }),
      button("Next", next, { disabled: !page.cursor }),
    );
  }
}

function taskFilter(task, onChoice) {
  const names = new Set([
    ...shared.meta.tasks.map((each) => each.name),
    ...shared.workers.flatMap((each) => each.tasks),
  ]);
  const byLowerCase = new Map([...names].map((name) => [name.toLowerCase(), name]));
  const onchange = ({ target }) => {
    const typed = target.value.trim();
    onChoice(names.has(typed) ? typed : (byLowerCase.get(typed.toLowerCase()) ?? typed));
  };
  const attributes = { type: "search", list: "known-tasks", placeholder: "Any task", "aria-label": "Task" };
  return [
    h("input", { ...attributes, value: task, onchange }),
    h(
      "datalist",
      { id: "known-tasks" },
      [...names].sort().map((value) => h("option", { value })),
    ),
  ];
}

function columns(state) {
  const error = ({ error, reason }) =>
    error ? h("span.clip.two", { title: error.message }, h("b", error.type), ` ${error.message}`) : words(reason ?? "");
  const took = (job) => duration(job.started_at && job.finished_at ? job.finished_at - job.started_at : null);
  const time = (title, name) => [title, (job) => when(job[name]), "figure"];
  const particular = {
    pending: [["Priority", (job) => job.priority ?? "–", "figure"], time("Enqueued", "enqueued_at")],
    scheduled: [time("Enqueued", "enqueued_at"), time("Due", "eta")],
    started: [["Progress", (job) => progress(job.progress) ?? "–"], time("Started", "started_at")],
    retry: [["Last error", error, "wide"], ["Retry", (job) => job.retries, "figure"], time("Due", "eta")],
    success: [["Took", took, "figure"], time("Finished", "finished_at")],
    failure: [["Error", error, "wide"], time("Failed", "finished_at")],
    revoked: [["Reason", (job) => words(job.reason ?? "revoked")], time("Ended", "finished_at")],
  };
  return [
    ["Job", (job) => h("div.stack", h("span.name", job.task), jobLink(job)), "lead"],
    ["Data", (job) => h("span.mono.clip.two.muted", inline(job.data)), "wide"],
    ...(particular[state] ?? []),
    ["", (job) => jobActions(job), "actions"],
  ];
}
