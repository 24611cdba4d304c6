-- Large payloads in rows of their own, and an index that finds the queues that have work. ../schema.sql explains them.
-- The jobs that are already stored keep their payloads where they are.

CREATE TABLE bullwork_payloads (job INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TRIGGER bullwork_payload_deleted AFTER DELETE ON bullwork_jobs WHEN length(old.data) = 0
BEGIN DELETE FROM bullwork_payloads WHERE job = old.key; END;

DROP INDEX bullwork_jobs_in_order;
CREATE INDEX bullwork_jobs_in_order ON bullwork_jobs (state, queue, rank, position);
