// The footer of a list that is read by cursor.

import { h } from "./dom.js";
import { button } from "./parts.js";
import { go } from "./state.js";

// The address of the page before each page that was reached by Next.
const earlier = new Map();

// `here(changes)` gives the address of the list, with its filters.
export function pager(note, here, cursor, nextCursor) {
  if (!cursor && !nextCursor) return null;
  const [current, following] = [here({ cursor }), here({ cursor: nextCursor })];
  const next = () => {
    earlier.set(following, current);
    go(following);
    scrollTo(0, 0);
  };
  return h(
    "footer.pager",
    h("span.muted", note),
    button("First", () => go(here()), { disabled: !cursor }),
    button("Previous", () => go(earlier.get(current)), { disabled: !earlier.has(current) }),
    button("Next", next, { disabled: !nextCursor }),
  );
}
