-- Schema version 5, which the files in migrations/ add up to. This file explains it, and only tests run it.
-- Times are seconds since the epoch. Names have a prefix so that the file can be shared.

CREATE TABLE bullwork_schema (version INTEGER NOT NULL);

CREATE TABLE bullwork_queues (
    key INTEGER PRIMARY KEY,
    namespace TEXT NOT NULL,
    name TEXT NOT NULL,
    paused INTEGER NOT NULL DEFAULT 0,
    last_number INTEGER NOT NULL DEFAULT 0,
    last_position INTEGER NOT NULL DEFAULT 0,
    -- How many of its jobs are in the state `success`. Counting a day's worth of rows would take too long.
    succeeded INTEGER NOT NULL DEFAULT 0,
    -- The longest result_ttl of its workers so far, for jobs that ended under version 1.
    longest_ttl REAL NOT NULL DEFAULT 0,
    -- The round in which its jobs with no fair key have their next turn.
    plain_round REAL NOT NULL DEFAULT 0,
    UNIQUE (namespace, name)
);

-- One index orders every state, because `rank` and `position` mean what that state needs:
--   state              rank                    position
--   pending            priority                place in line; negative at the front
--   pending, fair      2^32 + priority         its round
--   scheduled, blocked 2^60                    place behind the others of its order key
--   scheduled, retry   0                       when it is due
--   scheduled, held    the key of its line     place in that line, plus 2^40 if it has a fair key
--   started            0                       when its lease ends
--   a dead letter      1                       when it finished
--   other final states minus the milliseconds  when it finished
--                      for which it is kept; 0 if it ended under version 1
CREATE TABLE bullwork_jobs (
    key INTEGER PRIMARY KEY,
    queue INTEGER NOT NULL,
    id TEXT NOT NULL,
    state TEXT NOT NULL,
    rank INTEGER NOT NULL,
    position REAL NOT NULL,
    priority INTEGER NOT NULL,
    task TEXT NOT NULL,
    enqueued_at REAL NOT NULL,
    eta REAL,
    -- The token of the latest delivery. It outlives the outcome, so that a repeated settle is recognised.
    token TEXT NOT NULL DEFAULT '',
    -- When recovery first saw the lease expired.
    suspected_at REAL,
    retries INTEGER NOT NULL DEFAULT 0,
    redeliveries INTEGER NOT NULL DEFAULT 0,
    requeues INTEGER NOT NULL DEFAULT 0,
    revoked INTEGER NOT NULL DEFAULT 0,
    started_at REAL,
    -- The rest is JSON.
    options BLOB NOT NULL,
    history BLOB,
    ending BLOB,
    progress BLOB,
    value BLOB,
    -- Empty if the payload is in bullwork_payloads.
    data BLOB NOT NULL,
    -- [[group, name], place] of the line that let it out, until it is claimed.
    turn TEXT,
    -- The expiry of a held job. It may linger on one that was revoked.
    held_until REAL,
    -- What a durable job waits for. It is '' once it has waited, and NULL before.
    wait TEXT,
    fair_key TEXT,
    order_key TEXT,
    UNIQUE (queue, id)
);
-- The state comes first, so that a worker on many queues can skip those that have no waiting jobs.
CREATE INDEX bullwork_jobs_in_order ON bullwork_jobs (state, queue, rank, position);
CREATE INDEX bullwork_jobs_by_expiry ON bullwork_jobs (queue, held_until) WHERE held_until IS NOT NULL;
CREATE INDEX bullwork_jobs_by_fair_key ON bullwork_jobs (queue, fair_key, rank, position)
WHERE fair_key IS NOT NULL AND (state = 'pending' OR position > 1099511627776);
CREATE INDEX bullwork_jobs_by_order_key ON bullwork_jobs (queue, order_key, rank, position)
WHERE order_key IS NOT NULL AND state NOT IN ('success', 'failure', 'revoked');
-- The code adds to `succeeded` once for each batch. A trigger subtracts, so that rows deleted by hand count too.
CREATE TRIGGER bullwork_result_deleted AFTER DELETE ON bullwork_jobs WHEN old.state = 'success'
BEGIN UPDATE bullwork_queues SET succeeded = succeeded - 1 WHERE key = old.queue; END;

-- Large payloads, which are kept apart so that a change of state does not rewrite them. A trigger deletes them, because
-- a connection of the user's may not enforce foreign keys, and the next job could be given the same key.
CREATE TABLE bullwork_payloads (job INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TRIGGER bullwork_payload_deleted AFTER DELETE ON bullwork_jobs WHEN length(old.data) = 0
BEGIN DELETE FROM bullwork_payloads WHERE job = old.key; END;

CREATE TABLE bullwork_logs (
    key INTEGER PRIMARY KEY,
    job INTEGER NOT NULL REFERENCES bullwork_jobs ON DELETE CASCADE,
    line TEXT NOT NULL
);
CREATE INDEX bullwork_logs_by_job ON bullwork_logs (job);

CREATE TABLE bullwork_histories (
    job INTEGER NOT NULL REFERENCES bullwork_jobs ON DELETE CASCADE,
    -- From 1, without gaps.
    place INTEGER NOT NULL,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    UNIQUE (job, place),
    UNIQUE (job, key)
);

CREATE TABLE bullwork_follow_ups (
    job INTEGER PRIMARY KEY REFERENCES bullwork_jobs ON DELETE CASCADE,
    queue INTEGER NOT NULL,
    since REAL NOT NULL
);
CREATE INDEX bullwork_follow_ups_in_order ON bullwork_follow_ups (queue, since);

CREATE TABLE bullwork_dedupe (
    queue INTEGER NOT NULL,
    key TEXT NOT NULL,
    id TEXT NOT NULL,
    -- NULL while the job is unfinished.
    free_at REAL,
    PRIMARY KEY (queue, key)
) WITHOUT ROWID;
CREATE INDEX bullwork_dedupe_by_end ON bullwork_dedupe (queue, free_at);

CREATE TABLE bullwork_groups (
    key INTEGER PRIMARY KEY,
    namespace TEXT NOT NULL,
    name TEXT NOT NULL,
    size INTEGER NOT NULL DEFAULT 0,
    expires_at REAL,
    UNIQUE (namespace, name)
);
CREATE INDEX bullwork_groups_by_expiry ON bullwork_groups (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE bullwork_entries (
    grp INTEGER NOT NULL REFERENCES bullwork_groups ON DELETE CASCADE,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (grp, key)
) WITHOUT ROWID;

CREATE TABLE bullwork_broadcasts (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    channel TEXT NOT NULL,
    sent_at REAL NOT NULL,
    payload BLOB NOT NULL
);
CREATE INDEX bullwork_broadcasts_by_age ON bullwork_broadcasts (sent_at);

CREATE TABLE bullwork_listeners (channel TEXT PRIMARY KEY, until REAL NOT NULL) WITHOUT ROWID;

CREATE TABLE bullwork_lines (
    key INTEGER PRIMARY KEY,
    queue INTEGER NOT NULL,
    grp TEXT NOT NULL,
    name TEXT NOT NULL,
    deadline REAL NOT NULL,
    -- When a claim must next look at it: its deadline, or the moment since which it has had both credit and jobs.
    due_at REAL NOT NULL,
    credit INTEGER NOT NULL DEFAULT 0,
    last_place INTEGER NOT NULL DEFAULT 0,
    -- The seconds between its jobs' expected starts; 0 if they have none.
    spacing REAL NOT NULL DEFAULT 0,
    UNIQUE (queue, grp, name)
);
CREATE INDEX bullwork_lines_in_order ON bullwork_lines (queue, due_at);

-- The fair keys that take turns in a line. See line_keys.py.
CREATE TABLE bullwork_line_keys (
    line INTEGER NOT NULL,
    fair_key TEXT NOT NULL,
    turn INTEGER NOT NULL,
    PRIMARY KEY (line, fair_key)
) WITHOUT ROWID;
CREATE INDEX bullwork_line_keys_in_order ON bullwork_line_keys (line, turn);

-- The rule is '' once jobs were held under different ones. A row goes with the last line of its group.
CREATE TABLE bullwork_line_rules (
    queue INTEGER NOT NULL,
    grp TEXT NOT NULL,
    rule TEXT NOT NULL,
    PRIMARY KEY (queue, grp)
) WITHOUT ROWID;

-- The `key_rule`s that jobs were enqueued with.
CREATE TABLE bullwork_key_rules (queue INTEGER NOT NULL, rule TEXT NOT NULL, PRIMARY KEY (queue, rule)) WITHOUT ROWID;

CREATE TABLE bullwork_limits (
    namespace TEXT NOT NULL,
    grp TEXT NOT NULL,
    key TEXT NOT NULL,
    expires_at REAL NOT NULL,
    -- Its permits, starts and waiting lines, as the JSON of ../permit_rule.py.
    state BLOB NOT NULL,
    UNIQUE (namespace, grp, key)
);
CREATE INDEX bullwork_limits_by_expiry ON bullwork_limits (expires_at);
