// Node Bull, which keeps finished jobs and their results by default.
const Queue = require("bull");

exports.work = (url, concurrency, body) => new Queue("default", url).process(concurrency, body);

exports.producer = (url) => {
  const queue = new Queue("default", url);
  return {
    enqueue: (data) => queue.add(data),
    enqueueMany: (calls) => queue.addBulk(calls.map((data) => ({ data }))),
    storedResult: async (id) => (await queue.getJob(id)).returnvalue,
    listen: async () => (job) => job.finished(),
  };
};
