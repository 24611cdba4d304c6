// The search box. An id leads straight to its job or workflow, and any other text to a search of all jobs.

import { get, link } from "./api.js";
import { go } from "./state.js";

// The job or workflow that has this id, as [kind, address], or null.
export async function withId(id) {
  for (const kind of ["job", "workflow"]) {
    try {
      await get(kind, { id });
      return [kind, link(kind, { id })];
    } catch (error) {
      if (error.code === "ambiguous") return [kind, link(kind, { id })];
      if (error.code !== "not_found") break;
    }
  }
  return null;
}

export async function lookUp(text) {
  const from = location.hash;
  // Node numbers its jobs, but a number is likelier to be an order's. The search offers the job as well.
  const found = /^\d+$/.test(text) ? null : await withId(text);
  if (location.hash === from) go(found?.[1] ?? link("jobs", { q: text }));
}
