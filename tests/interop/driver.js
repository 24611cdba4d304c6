// Runs the snippets of JavaScript that a test sends over a private Unix socket, against unmodified Bull.
// Usage: node driver.js PACKAGE SOCKET. A request and its reply are each one line of JSON.
const net = require('net');
const readline = require('readline');

const [packageName, socketPath] = process.argv.slice(2);
const Queue = require(packageName);
const AsyncFunction = (async () => {}).constructor;
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

let errors = [];
let closers = [];
const record = (error) => errors.push(String((error && error.stack) || error));
process.on('uncaughtException', record);
process.on('unhandledRejection', record);

const scope = {
  require,
  Queue,
  sleep,
  q: null,
  seen: [],
  onReset: (close) => closers.push(close),

  open(name, options) {
    const queue = new Queue(name, options);
    const ownErrors = errors;
    queue.on('error', (error) => ownErrors.push(String(error.stack)));
    closers.push(() => queue.close(true));
    return queue;
  },

  // The same work as `work` in conftest.py. It notes each start in `seen`.
  async work(job) {
    const data = job.data;
    scope.seen.push({ id: String(job.id), at: Date.now() });
    if (data.sleep) await sleep(data.sleep * 1000);
    if (job.attemptsMade < (data.failures || 0)) throw new Error(data.message || `failure ${job.attemptsMade + 1}`);
    return data.value;
  },

  // Resolves once Redis has the subscriptions, which Bull 3 asks for only when the queue is ready.
  async listen(events, listener) {
    const q = scope.q;
    for (const event of events) q.on('global:' + event, (...values) => listener(event, ...values));
    while (!events.every((event) => q.registeredEvents && q.registeredEvents[event])) await sleep(1);
    await Promise.all(Object.values(q.registeredEvents));
  },

  // What Bull's API says of a job, without what differs from run to run.
  async report(id) {
    const job = await scope.q.getJob(id);
    return job && {
      state: await job.getState(),
      name: job.name,
      data: job.data,
      value: job.returnvalue,
      attemptsMade: job.attemptsMade,
      failedReason: job.failedReason || null,
      traces: job.stacktrace.length,
      processed: Boolean(job.processedOn),
      finished: Boolean(job.finishedOn),
    };
  },

  // Closes what a test opened, and returns the errors that Bull raised meanwhile.
  async reset() {
    const raised = [...errors];
    errors = [];
    // Bull stops taking jobs at once, but needs up to a second to close its connections.
    await Promise.race([Promise.allSettled(closers.map((close) => close())), sleep(20)]);
    closers = [];
    scope.seen = [];
    return raised;
  },

  begin(name, options) {
    errors = [];
    scope.q = scope.open(name, options);
  },
};

async function answer(line) {
  const { code, values } = JSON.parse(line);
  const names = { ...scope, ...values };
  try {
    return { value: await new AsyncFunction(...Object.keys(names), code)(...Object.values(names)) };
  } catch (error) {
    return { error: String((error && error.stack) || error) };
  }
}

net
  .createServer((socket) => {
    socket.on('error', () => {});
    readline.createInterface({ input: socket }).on('line', async (line) => {
      socket.end(JSON.stringify(await answer(line)));
    });
  })
  .listen(socketPath, () => console.log('listening'));
