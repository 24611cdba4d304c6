-- From this version on, the rank of a finished job says how long it is kept. Older rows keep their rank of 0.

ALTER TABLE bullwork_queues ADD COLUMN longest_ttl REAL NOT NULL DEFAULT 0;
