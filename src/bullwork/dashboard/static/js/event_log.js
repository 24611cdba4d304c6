// The newest events, with a row for each gap in them.
//
// Each stream ends soon, so that a server which is stopping need not wait long for it. The next one is opened while the
// last still runs, and what both bring is kept once. That needs no memory on the server, which may be many processes.

import { address } from "./api.js";
import { now } from "./format.js";

export const KEPT = 200;
const STREAM_SECONDS = 20;
// How many events are remembered in order to drop repeats. It is more than can arrive while two streams overlap.
const REMEMBERED = 5000;

export class EventLog {
  // Newest first. Neither the array nor a row is ever changed, so a page can hold on to them.
  rows = [];
  count = 0;
  #filter;
  #onChange;
  #sources = new Set();
  #listening = new Set();
  #seen = new Set();
  #serial = 0;

  constructor(filter, onChange) {
    this.#filter = filter;
    this.#onChange = onChange;
  }

  get isLive() {
    return this.#listening.size > 0;
  }

  start() {
    if (!this.#sources.size) this.#connect();
  }

  stop(why) {
    for (const source of this.#sources) this.#drop(source, why);
  }

  #connect() {
    const source = new EventSource(address("events", { ...this.#filter, seconds: STREAM_SECONDS }));
    this.#sources.add(source);
    source.addEventListener("ready", () => {
      if (!this.isLive && this.rows[0]?.gap) this.#amendNewest({ until: now() });
      this.#listening.add(source);
      this.#onChange();
    });
    source.addEventListener("ending", () => this.#connect());
    source.addEventListener("skipped", ({ data }) => {
      const [oldest] = this.#listening;
      if (source === oldest) this.#skip(JSON.parse(data).count);
    });
    source.onmessage = ({ data }) => this.#receive(data);
    source.onerror = () => this.#drop(source, "disconnected");
  }

  #drop(source, why) {
    source.close();
    this.#sources.delete(source);
    if (!this.#listening.delete(source) || this.isLive) return;
    if (this.rows[0]?.gap === why) this.#amendNewest({ until: null });
    else this.#add({ gap: why, time: now() });
  }

  #receive(text) {
    if (this.#seen.has(text)) return;
    this.#seen.add(text);
    if (this.#seen.size > REMEMBERED) this.#seen.delete(this.#seen.values().next().value);
    this.count++;
    this.#add(JSON.parse(text));
  }

  #skip(skipped) {
    this.count += skipped;
    this.#add({ gap: "skipped", time: now(), skipped });
  }

  #add(row) {
    this.rows = [{ ...row, serial: this.#serial++ }, ...this.rows.slice(0, KEPT - 1)];
    this.#onChange();
  }

  #amendNewest(changes) {
    this.rows = this.rows.with(0, { ...this.rows[0], ...changes });
    this.#onChange();
  }
}
