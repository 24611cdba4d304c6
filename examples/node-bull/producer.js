// An ordinary Bull producer. Nothing here knows that the worker is written in Python.
const Queue = require('bull');

async function main() {
  const queue = new Queue('text', process.env.REDIS_URL || 'redis://localhost:6379');
  queue.on('error', (error) => console.error(error.message));

  const job = await queue.add('count-words', { text: 'the quick fox and the lazy dog', top: 2 }, { attempts: 3 });
  console.log('result:', JSON.stringify(await job.finished()));

  const empty = await queue.add('count-words', { text: '' });
  await empty.finished().catch((error) => console.log('failure:', error.message));

  await queue.close();
}

main();
