// graphile-worker for Node, with the batching that its docs advise for speed. It deletes a job that has succeeded.
const { Logger, makeWorkerUtils, run } = require("graphile-worker");

const logger = new Logger(() => () => {});

exports.work = (connectionString, concurrency, body) =>
  run({
    connectionString,
    concurrency,
    logger,
    taskList: { bench: (data) => body({ data }) },
    preset: { worker: { localQueue: { size: concurrency + 1 }, completeJobBatchDelay: 0, failJobBatchDelay: 0 } },
  });

exports.producer = async (connectionString) => {
  const utils = await makeWorkerUtils({ connectionString, logger });
  await utils.migrate();
  return {
    enqueue: (data) => utils.addJob("bench", data),
    enqueueMany: (calls) => utils.addJobs(calls.map((payload) => ({ identifier: "bench", payload }))),
  };
};
