import { action } from "../actions.js";
import { get, link, post } from "../api.js";
import { h } from "../dom.js";
import { counted, number, when } from "../format.js";
import { drawGraph } from "../graph.js";
import { valueCard } from "../json.js";
import { card, header, jobLink, notice, stateBadge, table } from "../parts.js";
import { expiredRun } from "./schedules.js";

const FAILURE_COLUMNS = [
  ["Step", (job) => h("div.stack", h("span.name", job.task), jobLink(job)), "lead"],
  ["Error", ({ error }) => error && h("span.clip.two", h("b", error.type), ` ${error.message}`), "wide"],
  ["Ended", (job) => when(job.finished_at), "figure"],
];

export function open({ id, schedule }) {
  let flow;
  let hasScrolled = false;

  return {
    title: "Workflow",
    section: "workflows",
    notFound: () => expiredRun(schedule),

    async load(isPoll) {
      if (!(isPoll && flow.state === "success")) flow = await get("workflow", { id });
    },

    draw() {
      const { done, failed, skipped, omitted, total, result } = flow;
      const tally = [
        `${number(done)} of ${counted(total, "step")} done`,
        failed && `${number(failed)} failed`,
        skipped && `${number(skipped)} skipped`,
        omitted && `${number(omitted)} from the middle not drawn`,
      ];
      return [
        header(
          ["Workflow", stateBadge(flow.state)],
          [
            h("span.mono", id),
            [" · started ", when(flow.started_at)],
            flow.finished_at && [flow.is_open ? " · stopped " : " · ended ", when(flow.finished_at)],
          ],
          flow.retry && retryAction(id, flow.retry),
          flow.is_open && revokeAction(id, flow),
        ),
        causeNotice(flow),
        card("Steps", h("div.graph", drawGraph(flow)), h("span.muted", tally.filter(Boolean).join(" · "))),
        failuresCard(flow),
        result && valueCard("Result", result.value, result.shortened),
        flow.state === "success" && !result && card("Result", h("p.padded.muted", "Its task has store_result=False.")),
      ];
    },

    // Once, so that a refresh leaves the reader's place alone.
    drawn() {
      const node = !hasScrolled && document.querySelector(".node.failure");
      if (!node) return;
      const graph = node.closest(".graph");
      const [inner, outer] = [node.getBoundingClientRect(), graph.getBoundingClientRect()];
      graph.scrollBy(inner.x - outer.x - (outer.width - inner.width) / 2, inner.y - outer.y - outer.height / 2);
      hasScrolled = true;
    },
  };
}

function retryAction(id, retry) {
  return action(`Retry ${counted(retry.count, "failed step")}`, `of workflow ${id}`, {
    run: () => post("workflow/retry", { id, ...retry }).then(({ count }) => `Retried ${counted(count, "step")}.`),
  });
}

function revokeAction(id, { state, retry }) {
  const dead = retry ? " It can never resume. Its dead letters stay until they are deleted." : "";
  return action("Revoke", `workflow ${id}`, {
    tone: "danger",
    ask: {
      title: "Revoke this workflow?",
      text: `Its waiting steps never run, and those that are running are asked to stop.${dead}`,
    },
    run: () => post("workflow/revoke", { id, state }).then(() => "The workflow is revoked."),
  });
}

function causeNotice({ cause }) {
  if (!cause?.error) return null;
  const step = h("a", { href: link("job", { id: cause.id, queue: cause.queue }) }, cause.task);
  return notice(cause.state, h("span", step, " ended with ", h("strong", cause.error.type), `: ${cause.error.message}`));
}

// The notice has told of a lone failure already.
function failuresCard({ cause, failures, more_failures: more }) {
  if (failures.length <= (cause ? 1 : 0)) return null;
  const aside = more > 0 && h("span.muted", `The first ${failures.length} of ${number(failures.length + more)}`);
  return card(
    "Failed steps",
    table(FAILURE_COLUMNS, failures, (job) => job.id),
    aside,
  );
}
