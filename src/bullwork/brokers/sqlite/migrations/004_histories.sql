-- Durable jobs, and keys. ../schema.sql explains them.

ALTER TABLE bullwork_jobs ADD COLUMN wait TEXT;

CREATE TABLE bullwork_histories (
    job INTEGER NOT NULL REFERENCES bullwork_jobs ON DELETE CASCADE,
    place INTEGER NOT NULL,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    UNIQUE (job, place),
    UNIQUE (job, key)
);

ALTER TABLE bullwork_queues ADD COLUMN plain_round REAL NOT NULL DEFAULT 0;
ALTER TABLE bullwork_jobs ADD COLUMN fair_key TEXT;
ALTER TABLE bullwork_jobs ADD COLUMN order_key TEXT;
CREATE INDEX bullwork_jobs_by_fair_key ON bullwork_jobs (queue, fair_key, rank, position)
WHERE fair_key IS NOT NULL AND (state = 'pending' OR position > 1099511627776);
CREATE INDEX bullwork_jobs_by_order_key ON bullwork_jobs (queue, order_key, rank, position)
WHERE order_key IS NOT NULL AND state NOT IN ('success', 'failure', 'revoked');

CREATE TABLE bullwork_line_keys (
    line INTEGER NOT NULL,
    fair_key TEXT NOT NULL,
    turn INTEGER NOT NULL,
    PRIMARY KEY (line, fair_key)
) WITHOUT ROWID;
CREATE INDEX bullwork_line_keys_in_order ON bullwork_line_keys (line, turn);

CREATE TABLE bullwork_key_rules (queue INTEGER NOT NULL, rule TEXT NOT NULL, PRIMARY KEY (queue, rule)) WITHOUT ROWID;
