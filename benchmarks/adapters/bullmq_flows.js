// Chains of three as BullMQ's flows: `add URL COUNT`, or `work URL CONCURRENCY pass|ignore`.
const { FlowProducer, Worker } = require("bullmq");

const [command, url, number, results] = process.argv.slice(2);
const connection = { url };
const step = (data, child) => ({ name: "increment", queueName: "default", data, children: child && [child] });

async function add(count) {
  const producer = new FlowProducer({ connection });
  for (let first = 0; first < count; first += 500) {
    const numbers = Array.from({ length: Math.min(500, count - first) }, (_, at) => first + at);
    await producer.addBulk(numbers.map((number) => step({}, step({}, step({ number })))));
  }
  await producer.close();
}

// A parent is not given its child's result, and has to ask for it.
const pass = async (job) => (job.data.number ?? Object.values(await job.getChildrenValues())[0]) + 1;
const ignore = async () => 1;

if (command === "add") add(Number(number));
else new Worker("default", results === "pass" ? pass : ignore, { connection, concurrency: Number(number) });
