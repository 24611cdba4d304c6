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

export const go = (hash) => (location.hash = hash);
