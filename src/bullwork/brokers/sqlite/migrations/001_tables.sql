-- The first tables. ../schema.sql explains them.

CREATE TABLE bullwork_schema (version INTEGER NOT NULL);
INSERT INTO bullwork_schema VALUES (1);

CREATE TABLE bullwork_queues (
    key INTEGER PRIMARY KEY,
    namespace TEXT NOT NULL,
    name TEXT NOT NULL,
    paused INTEGER NOT NULL DEFAULT 0,
    last_number INTEGER NOT NULL DEFAULT 0,
    last_position INTEGER NOT NULL DEFAULT 0,
    succeeded INTEGER NOT NULL DEFAULT 0,
    UNIQUE (namespace, name)
);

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
    token TEXT NOT NULL DEFAULT '',
    suspected_at REAL,
    retries INTEGER NOT NULL DEFAULT 0,
    redeliveries INTEGER NOT NULL DEFAULT 0,
    requeues INTEGER NOT NULL DEFAULT 0,
    revoked INTEGER NOT NULL DEFAULT 0,
    started_at REAL,
    options BLOB NOT NULL,
    history BLOB,
    ending BLOB,
    progress BLOB,
    value BLOB,
    data BLOB NOT NULL,
    UNIQUE (queue, id)
);
CREATE INDEX bullwork_jobs_in_order ON bullwork_jobs (queue, state, rank, position);
CREATE TRIGGER bullwork_result_deleted AFTER DELETE ON bullwork_jobs WHEN old.state = 'success'
BEGIN UPDATE bullwork_queues SET succeeded = succeeded - 1 WHERE key = old.queue; END;

CREATE TABLE bullwork_logs (
    key INTEGER PRIMARY KEY,
    job INTEGER NOT NULL REFERENCES bullwork_jobs ON DELETE CASCADE,
    line TEXT NOT NULL
);
CREATE INDEX bullwork_logs_by_job ON bullwork_logs (job);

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
