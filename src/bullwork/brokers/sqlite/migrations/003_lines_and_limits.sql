-- Held jobs and permits. ../schema.sql explains them.

ALTER TABLE bullwork_jobs ADD COLUMN turn TEXT;
ALTER TABLE bullwork_jobs ADD COLUMN held_until REAL;
CREATE INDEX bullwork_jobs_by_expiry ON bullwork_jobs (queue, held_until) WHERE held_until IS NOT NULL;

CREATE TABLE bullwork_lines (
    key INTEGER PRIMARY KEY,
    queue INTEGER NOT NULL,
    grp TEXT NOT NULL,
    name TEXT NOT NULL,
    deadline REAL NOT NULL,
    due_at REAL NOT NULL,
    credit INTEGER NOT NULL DEFAULT 0,
    last_place INTEGER NOT NULL DEFAULT 0,
    spacing REAL NOT NULL DEFAULT 0,
    UNIQUE (queue, grp, name)
);
CREATE INDEX bullwork_lines_in_order ON bullwork_lines (queue, due_at);

CREATE TABLE bullwork_line_rules (
    queue INTEGER NOT NULL,
    grp TEXT NOT NULL,
    rule TEXT NOT NULL,
    PRIMARY KEY (queue, grp)
) WITHOUT ROWID;

CREATE TABLE bullwork_limits (
    namespace TEXT NOT NULL,
    grp TEXT NOT NULL,
    key TEXT NOT NULL,
    expires_at REAL NOT NULL,
    state BLOB NOT NULL,
    UNIQUE (namespace, grp, key)
);
CREATE INDEX bullwork_limits_by_expiry ON bullwork_limits (expires_at);
