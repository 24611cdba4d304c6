-- Durable jobs. ../schema.sql explains them.

ALTER TABLE bullwork_jobs ADD COLUMN wait TEXT;

CREATE TABLE bullwork_histories (
    job INTEGER NOT NULL REFERENCES bullwork_jobs ON DELETE CASCADE,
    place INTEGER NOT NULL,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    UNIQUE (job, place),
    UNIQUE (job, key)
);
