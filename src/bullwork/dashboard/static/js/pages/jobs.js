import { jobActions, queueActions } from "../actions.js";
import { link } from "../api.js";
import { h } from "../dom.js";
import { compact, counted, duration, inline, number, stamp, sum, when, words } from "../format.js";
import { withId } from "../lookup.js";
import { pager } from "../pager.js";
import {
  STATES,
  badge,
  button,
  empty,
  filterBox,
  header,
  heldNote,
  isPointingAtRows,
  jobLink,
  meter,
  notice,
  progress,
  queueSelect,
  stateName,
  suggestions,
  table,
} from "../parts.js";
import { Search, keyOf } from "../search.js";
import { go, knownTasks, shared } from "../state.js";
import { awaited, jobBadges } from "../waiting.js";

const label = (state) => stateName(state).replace(/./, (first) => first.toUpperCase());

export function open({ q, queue, state, task, workflow, since, retried, cursor }, repaint) {
  const narrowing = { q, task, workflow, since, retried };
  const isNarrowed = Object.values(narrowing).some(Boolean);
  const filters = { ...narrowing, queue, state };
  const here = (changes) => link("jobs", { ...filters, ...changes });
  const queues = () => shared.queues.filter((each) => !queue || each.name === queue);
  const stored = (states) => sum(queues(), (each) => sum(states, (one) => each.counts[one]));
  let search, latest, named;
  let isHeld = false;

  return {
    title: "Jobs",
    section: "jobs",

    async load(isPoll) {
      isHeld = isPoll && isPointingAtRows();
      if (isHeld || (isPoll && search.isLong)) return;
      const fresh = (latest = new Search(filters, cursor, repaint));
      [named] = await Promise.all([isPoll || !q ? named : withId(q), fresh.begin()]);
      // The page was left, or loaded again, in the meantime.
      if (fresh !== latest && search) return;
      search?.stop();
      search = fresh;
      if (search === latest && search.isLong) search.resume();
      this.isCostly = search.isLarge;
    },

    draw() {
      const only = queues().length === 1 && queues()[0];
      const tab = (each) => {
        const count = stored(each ? [each] : STATES);
        return h(
          "a",
          { href: here({ state: each }), "aria-current": each === state && "true", class: count ? each : null },
          each ? label(each) : "All",
          // The tallies count every job, so beside a search they would look like the number of matches.
          !isNarrowed && h("span.tally", { title: number(count) }, compact(count)),
        );
      };
      return [
        header(
          ["Jobs", only.paused && badge("queue paused", "retry")],
          [summary(), search.isLong ? " · reload to search again" : heldNote(isHeld)],
          queueSelect(shared.queues, queue, (name) => go(here({ queue: name }))),
          taskFilter(task, (name) => go(here({ task: name }))),
          // Beside a search, Purge would seem to apply to what was found.
          only && !isNarrowed && queueActions(only, " queue"),
        ),
        searchBar(),
        named && notice("", h("span", `A ${named[0]} has the id “${q}”. `, h("a", { href: named[1] }, "Open it"))),
        h(
          "section.card",
          { "data-key": "jobs" },
          h("nav.tabs", { "aria-label": "States" }, [undefined, ...STATES].map(tab)),
          // It stays once the search has ended, or the rows would move under the pointer.
          search.isLong && searching(),
          search.jobs.length ? table(columns(state, only), search.jobs, keyOf) : search.isComplete && nothing(),
          search.isComplete && pager(`${counted(search.jobs.length, "job")} on this page`, here, cursor, search.cursor),
        ),
      ];
    },

    close() {
      latest = null;
      search?.stop();
    },
  };

  function summary() {
    const isWhole = !cursor && !search.cursor;
    if (isNarrowed && isWhole) return `${number(search.jobs.length)} found among ${counted(search.scanned, "job")}`;
    const order = ["pending", "scheduled", "retry"].includes(state) ? "In the order they will run" : "Newest first";
    if (!shared.meta.lists_in_order || state === "started") return "In no particular order";
    if (!STATES.includes(state)) return "Waiting jobs first, then running ones, then those that have finished";
    return queues().length > 1 ? `${order}, queue by queue` : order;
  }

  function searchBar() {
    const onsubmit = (event) => {
      event.preventDefault();
      const target = here({ q: event.target.elements.q.value.trim() });
      if (target === location.hash) shared.refresh();
      else go(target);
    };
    const chip = (name, text) => h("a.chip", { href: here({ [name]: null }), title: "Remove this filter" }, text, " ×");
    const placeholder = "Part of a name, an argument or an error: order 1041, order_id=1041, “card declined”";
    return h(
      "form.search",
      { "data-key": "search", role: "search", onsubmit },
      h("input", { name: "q", type: "search", value: q, placeholder, "aria-label": "Search jobs", maxlength: 1000 }),
      h("button", "Search"),
      workflow && chip("workflow", `workflow ${workflow}`),
      retried && chip("retried", "retried"),
      since && chip("since", `since ${Date.parse(since) ? stamp(Date.parse(since) / 1000) : since}`),
    );
  }

  function searching() {
    const total = Math.max(stored(state?.split(",") ?? STATES), search.scanned);
    const act = (change) => () => {
      change();
      repaint();
    };
    // A later page does not know how many jobs lie before it.
    const seen = cursor ? counted(search.scanned, "more job") : `${number(search.scanned)} of ${counted(total, "job")}`;
    const [stop, resume] = [act(() => search.stop()), act(() => search.resume())];
    return h(
      "div.searching",
      { "data-key": "searching" },
      !cursor && meter(search.scanned, total, "Searched so far"),
      h("span", `${search.isRunning || search.isComplete ? "Searched" : "Stopped after"} ${seen}. `, search.error?.message),
      search.isRunning ? button("Stop", stop) : !search.isComplete && button("Search on", resume),
    );
  }

  function nothing() {
    const kind = [cursor && "more", STATES.includes(state) && stateName(state), task, "jobs"].filter(Boolean).join(" ");
    const wider = (changes, text) => [" ", h("a.block", { href: here(changes) }, text)];
    return empty(
      isNarrowed ? "search" : "jobs",
      cursor ? "No more jobs" : q ? "No job matches" : "No jobs here",
      `${queue ? `${queue} has` : "There are"} no ${kind}${q ? ` with “${q}”` : ""}.`,
      isNarrowed && " A finished job is kept only until its result expires.",
      q && " Masked values are not searched.",
      task && !q && wider({ task: null, q: task }, `Search for “${task}” as a part of a name`),
      task && wider({ task: null }, "Show every task"),
      isNarrowed && (queue || state) && wider({ queue: null, state: null }, "Search every queue and state"),
    );
  }
}

function taskFilter(task, onChoice) {
  const names = knownTasks();
  const onchange = (typed) => {
    // People leave out the module.
    const meant = [...names].filter((name) => `.${name}`.toLowerCase().endsWith(`.${typed}`.toLowerCase()));
    onChoice(names.has(typed) || meant.length !== 1 ? typed : meant[0]);
  };
  return [
    filterBox("Task", task, onchange, { list: "known-tasks", placeholder: "Any task" }),
    suggestions("known-tasks", names),
  ];
}

function columns(state, isOneQueue) {
  const error = ({ error, reason }) =>
    error ? h("span.clip.two", { title: error.message }, h("b", error.type), ` ${error.message}`) : words(reason ?? "");
  const took = (job) => duration(job.started_at && job.finished_at ? job.finished_at - job.started_at : null);
  const time = (title, name) => [title, (job) => when(job[name]), "figure"];
  const due = (job) => awaited(job) && `waits for ${awaited(job)}`;
  const particular = {
    pending: [["Priority", (job) => job.priority ?? "–", "figure"], time("Enqueued", "enqueued_at")],
    scheduled: [time("Enqueued", "enqueued_at"), ["Due", (job) => due(job) ?? when(job.eta), "figure"]],
    started: [
      ["State", (job) => h("div.stack.state", jobBadges(job))],
      ["Progress", (job) => progress(job.progress) ?? "–"],
      time("Started", "started_at"),
    ],
    retry: [["Last error", error, "wide"], ["Retry", (job) => job.retries, "figure"], time("Due", "eta")],
    success: [["Took", took, "figure"], time("Finished", "finished_at")],
    failure: [["Error", error, "wide"], time("Failed", "finished_at")],
    revoked: [["Reason", (job) => words(job.reason ?? "revoked")], time("Ended", "finished_at")],
  };
  const startOf = (job) => (job.state === "started" ? job.started_at : job.eta);
  const latest = (job) => due(job) ?? when(job.finished_at ?? startOf(job) ?? job.enqueued_at);
  const data = (job) => h("span.mono.clip.two.muted", inline(job.data));
  const ofAnyState = [
    ["Data and error", (job) => h("div.stack", data(job), job.error && error(job)), "wide"],
    ["State", (job) => h("div.stack.state", jobBadges(job), h("span.muted", latest(job)))],
  ];
  const name = (job) => h("span", h("span.name", job.task), !isOneQueue && h("span.muted", ` in ${job.queue}`));
  return [
    ["Job", (job) => h("div.stack", name(job), jobLink(job)), "lead"],
    ...(STATES.includes(state) ? [["Data", data, "wide"], ...particular[state]] : ofAnyState),
    ["", (job) => jobActions(job), "actions"],
  ];
}
