// The producer of one Node library, answering the same requests as driver.py; or, with "work", its worker.
const { appendFileSync } = require("node:fs");
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");

const { BENCH_URL, BENCH_TASK = "noop", BENCH_CONCURRENCY = "100" } = process.env;
const library = require(`./${process.argv[2]}.js`);
const padding = BENCH_TASK === "mix" ? { payload: "p".repeat(1024) } : {};

const monotonic = () => Number(process.hrtime.bigint()) / 1e9;

const bodies = {
  noop: async (job) => job.data.x,
  stamp: async (job) => appendFileSync("starts", `${job.data.x} ${monotonic()}\n`),
  async mix(job) {
    await sleep(10);
    if (job.data.x % 100 === 99) throw new Error("a planned failure");
    return job.data.x;
  },
};

function numbered(first, count) {
  return Array.from({ length: count }, (_, n) => ({ x: first + n, ...padding }));
}

// The first pass is as long as the second, because V8 takes that long to optimise the library.
async function timed(addSome, seconds) {
  let stored = 0;
  let rate;
  for (const duration of [seconds, seconds]) {
    const began = performance.now();
    let added = 0;
    while (performance.now() - began < duration * 1000) added += await addSome();
    rate = (added * 1000) / (performance.now() - began);
    stored += added;
  }
  return { rate, stored };
}

async function produce() {
  const producer = await library.producer(BENCH_URL);
  const samples = new Map();
  const requests = {
    install() {},
    async load({ count }) {
      for (let first = 0; first < count; first += 1000) {
        const jobs = await producer.enqueueMany(numbered(first, Math.min(1000, count - first)));
        samples.set(first, jobs[0].id);
      }
    },
    async check() {
      for (const [x, id] of samples) {
        const value = await producer.storedResult(id);
        if (value !== x) throw new Error(`job ${x} stored ${value}`);
      }
    },
    enqueue_async: ({ seconds }) => timed(() => producer.enqueue({ x: 7 }).then(() => 1), seconds),
    async enqueue_from_coroutines({ seconds, callers }) {
      const caller = () => timed(() => producer.enqueue({ x: 7 }).then(() => 1), seconds);
      const replies = await Promise.all(Array.from({ length: callers }, caller));
      const total = (name) => replies.reduce((sum, reply) => sum + reply[name], 0);
      return { rate: total("rate"), stored: total("stored") };
    },
    enqueue_bulk({ seconds, size }) {
      const calls = numbered(0, size);
      return timed(async () => (await producer.enqueueMany(calls)).length, seconds);
    },
    async enqueue_spaced({ count, pause }) {
      const times = [];
      for (let x = 0; x < count; x++) {
        await sleep(pause * 1000 * (0.5 + Math.random()));
        times.push(monotonic());
        await producer.enqueue({ x });
      }
      return times;
    },
    async round_trips({ seconds, pause }) {
      const result = await producer.listen();
      const call = async () => result(await producer.enqueue({ x: 7 }));
      for (let n = 0; n < 1000; n++) await call();
      const times = [];
      for (const deadline = performance.now() + seconds * 1000; performance.now() < deadline; ) {
        await sleep(pause * 1000 * (0.5 + Math.random()));
        const began = performance.now();
        const value = await call();
        times.push(performance.now() - began);
        if (value !== 7) throw new Error(`the result was ${value}`);
      }
      return times;
    },
  };
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [name, args] = JSON.parse(line);
    console.log(JSON.stringify((await requests[name](args)) ?? null));
  }
}

if (process.argv[3] === "work") library.work(BENCH_URL, Number(BENCH_CONCURRENCY), bodies[BENCH_TASK]);
else produce();
