import { action, jobActions } from "../actions.js";
import { get, link, post } from "../api.js";
import { h } from "../dom.js";
import { counted, number, when } from "../format.js";
import { drawGraph } from "../graph.js";
import { card, header, notice, stateBadge } from "../parts.js";

export function open({ id }) {
  let flow;

  return {
    title: "Workflow",
    section: "workflows",

    async load() {
      flow = await get("workflow", { id });
    },

    draw() {
      const { cause, done, failed, skipped, omitted, total } = flow;
      const revoke = action("Revoke", `workflow ${id}`, {
        tone: "danger",
        ask: { title: "Revoke this workflow?", text: "Its unfinished jobs are revoked, and later steps never run." },
        run: () => post("workflow/revoke", { id }).then(() => "Revoked."),
      });
      const tally = [
        `${number(done)} of ${counted(total, "step")} done`,
        failed && `${number(failed)} failed`,
        skipped && `${number(skipped)} skipped`,
        omitted && `${number(omitted)} from the middle not drawn`,
      ];
      return [
        header(
          ["Workflow", stateBadge(flow.state)],
          [h("span.mono", id), " · started ", when(flow.started_at)],
          flow.state === "started" && revoke,
        ),
        cause?.error &&
          notice(
            cause.state,
            h(
              "span",
              h("a", { href: link("job", { id: cause.id, queue: cause.queue }) }, cause.task),
              " ended with ",
              h("strong", cause.error.type),
              `: ${cause.error.message}`,
            ),
            cause.dead_letter_queue && jobActions(cause),
          ),
        card("Steps", h("div.graph", drawGraph(flow)), h("span.muted", tally.filter(Boolean).join(" · "))),
      ];
    },
  };
}
