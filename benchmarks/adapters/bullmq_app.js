// BullMQ for Node, which keeps finished jobs and their results by default.
const { Queue, QueueEvents, Worker } = require("bullmq");

exports.work = (url, concurrency, body) => new Worker("default", body, { connection: { url }, concurrency });

exports.producer = (url) => {
  const queue = new Queue("default", { connection: { url } });
  return {
    enqueue: (data) => queue.add("bench", data),
    enqueueMany: (calls) => queue.addBulk(calls.map((data) => ({ name: "bench", data }))),
    storedResult: async (id) => (await queue.getJob(id)).returnvalue,
    async listen() {
      const events = new QueueEvents("default", { connection: { url } });
      await events.waitUntilReady();
      return (job) => job.waitUntilFinished(events);
    },
  };
};
