// What every page may read. main.js keeps it fresh.

export const shared = {
  meta: null,
  queues: [],
  unusable: [],
  workers: [],
  alerts: [],
  // Reads everything again, then draws.
  refresh: async () => {},
};

// The names of the tasks that the app or any live worker knows.
export const knownTasks = () =>
  new Set([...shared.meta.tasks.map((task) => task.name), ...shared.workers.flatMap((worker) => worker.tasks)]);

export const go = (hash) => (location.hash = hash);
