// One page of jobs. The server looks at a few thousand in each call, so filling a page can take many.

import { get } from "./api.js";

const PAGE_SIZE = 50;
// A search that needs more calls than this goes on after the page is drawn, and is not repeated by itself.
const QUICK_CALLS = 3;

export class Search {
  jobs = [];
  scanned = 0;
  isLong = false;
  isRunning = false;
  // It ended with room on the page, because its jobs are very large.
  isLarge = false;
  error = null;
  #filters;
  #onProgress;
  #isFull = false;
  #run = null;

  constructor(filters, cursor, onProgress) {
    [this.#filters, this.cursor, this.#onProgress] = [filters, cursor, onProgress];
  }

  get isComplete() {
    return this.#isFull || !this.cursor;
  }

  async begin() {
    for (let calls = 0; calls < QUICK_CALLS; calls++) {
      this.#add(await this.#ask());
      if (this.isComplete) return;
    }
    this.isLong = true;
  }

  async resume() {
    const run = (this.#run = Symbol());
    [this.isRunning, this.error] = [true, null];
    while (!this.isComplete && !this.error) {
      const [reply, error] = await this.#ask().then(
        (reply) => [reply, null],
        (error) => [null, error],
      );
      if (this.#run !== run) return;
      if (reply) this.#add(reply);
      this.error = error;
      this.isRunning = !this.isComplete && !error;
      this.#onProgress();
    }
  }

  stop() {
    [this.#run, this.isRunning] = [null, false];
  }

  #ask() {
    return get("jobs", { ...this.#filters, limit: PAGE_SIZE - this.jobs.length, cursor: this.cursor });
  }

  #add({ jobs, cursor, scanned, full }) {
    // A job that moved on to another state comes again.
    const again = new Set(jobs.map(keyOf));
    this.jobs = [...this.jobs.filter((job) => !again.has(keyOf(job))), ...jobs];
    [this.cursor, this.#isFull] = [cursor, full];
    this.scanned += scanned;
    this.isLarge = full && this.jobs.length < PAGE_SIZE;
  }
}

// Two queues may each have a job with one id, and no queue's name has a comma.
export const keyOf = (job) => `${job.queue},${job.id}`;
