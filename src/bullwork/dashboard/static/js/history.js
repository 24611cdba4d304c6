// A job's steps, sleeps, signals and children, and what it waits for.

import { get, link } from "./api.js";
import { h } from "./dom.js";
import { absolute, duration, inline, number, relative, stamp } from "./format.js";
import { button, card, notice } from "./parts.js";
import { signalButton } from "./signal.js";
import { shared } from "./state.js";

const PAGE_SIZE = 50;
// The server reads a history whole, so a longer one is refreshed rarely.
const LONG = 2000;
const KINDS = { step: "Step", sleep: "Sleep", receive: "Wait for", signal: "Signal", child: "Child", enqueue: "Enqueue" };
const TONES = { waiting: "scheduled", abandoned: "revoked" };

const childLink = (id, text) => h("a", { href: link(/^wf\d-[0-9a-f]+$/.test(id) ? "workflow" : "job", { id }) }, text);

export function openHistory() {
  // With no offset it follows the newest entries.
  let view = { offset: null, troubled: false };
  let reply;
  let problem;

  const show = (changes) => {
    view = { ...view, ...changes };
    shared.refresh();
  };

  return {
    isLong: () => reply?.total > LONG,

    // The rest of the job's page is of use even if its history cannot be read.
    async load({ id, queue }) {
      try {
        [reply, problem] = [await get("job/history", { id, queue, limit: PAGE_SIZE, ...view }), null];
      } catch (error) {
        [reply, problem] = [null, error.message];
      }
    },

    notice(job) {
      if (!reply?.waiting_for) return null;
      const { kind, name, until } = reply.waiting_for;
      const what = {
        sleep: ["Sleeping"],
        backoff: ["Waiting to try the step ", h("strong", name), " again"],
        signal: ["Waiting for the signal ", h("strong", name)],
        child: ["Waiting for its child ", childLink(name, name)],
      }[kind] ?? [`Waiting for ${kind}`];
      const end = until && kind !== "child" ? ` until ${absolute(until)} (${relative(until)}).` : ".";
      return notice("scheduled", h("span", what, end), reply.signal && signalButton(job, reply));
    },

    card(job) {
      if (problem) return card("History", h("p.padded.muted", problem));
      if (!reply?.total) return null;
      const { entries, offset, total, troubled } = reply;
      const label = view.troubled ? "Show all" : `Show the ${number(troubled)} with errors`;
      const filter = button(label, () => show({ troubled: !view.troubled, offset: null }), { class: "small" });
      const rows = entries.map((entry, index) => row(entry, offset + index, job));
      return card(
        "History",
        [h("ol.timeline", rows), pager(view.troubled ? troubled : total)],
        (view.troubled || (troubled > 0 && total > PAGE_SIZE)) && filter,
      );
    },
  };

  function pager(count) {
    const { entries, offset } = reply;
    const end = offset + entries.length;
    const move = (label, to, disabled) => button(label, () => show({ offset: to }), { disabled });
    return (
      count > PAGE_SIZE &&
      h(
        "footer.pager",
        h("span.muted", `${number(offset + 1)} to ${number(end)} of ${number(count)}`),
        move("Oldest", 0, !offset),
        move("Older", Math.max(offset - PAGE_SIZE, 0), !offset),
        move("Newer", end + PAGE_SIZE < count ? end : null, end >= count),
        move("Newest", null, end >= count),
      )
    );
  }
}

function row(entry, place, job) {
  const { kind, name, key, attempts, until, started_at: start, finished_at: end } = entry;
  const isOver = ["success", "failure", "revoked"].includes(job.state);
  const state = entry.state === "waiting" && isOver ? "abandoned" : entry.state;
  const notes = [
    state !== "success" && (state === "failure" ? "failed" : state),
    state === "waiting" && until && kind !== "child" && `until ${stamp(until)}`,
    end && kind !== "signal" && kind !== "enqueue" && duration(end - start),
    attempts > 1 && `${number(attempts)} attempts`,
    key != null && `${kind === "signal" ? "id" : "key"} ${key}`,
  ];
  return h(
    "li",
    { class: TONES[state] ?? state, "data-key": place },
    h(
      "div.step",
      h("span", `${KINDS[kind] ?? kind} `, h("strong", entry.child_id ? childLink(entry.child_id, name) : name)),
      h("span.muted", notes.filter(Boolean).join(" · ")),
      h("time", { title: absolute(start) }, stamp(start)),
    ),
    entry.error ? errorDetail(entry.error) : entry.value != null && h("p.mono.message", inline(entry.value)),
  );
}

export function errorDetail({ type, message, traceback }, isOpen = false) {
  const line = message == null ? type : `${type}: ${message}`;
  if (!traceback) return h("p.mono.message", line);
  return h("details", { open: isOpen }, h("summary.mono", line), h("pre.trace", { tabindex: 0 }, traceback.trimEnd()));
}
