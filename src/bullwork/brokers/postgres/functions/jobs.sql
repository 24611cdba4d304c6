-- Jobs by their keys. A STABLE function sees one snapshot throughout, so it never misses a job that is moving
-- between `active` and `ended`.

-- The jobs that exist, in no order, in the columns that ../../sql/rows.py reads.
CREATE OR REPLACE FUNCTION bullwork.records(wanted jsonb) RETURNS TABLE (
    id text, task text, data bytea, enqueued_at float8, options bytea, token text, eta float8, retries integer,
    redeliveries integer, requeues integer, history bytea, is_revoked boolean, wait text, state text, value bytea,
    ending bytea, progress bytea, started_at float8, finished_at float8
) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    keys text[] := bullwork._texts(wanted);
BEGIN
    RETURN QUERY SELECT substr(job.key, 17), task, data, enqueued_at, options, rest.*
    FROM bullwork.jobs AS job, LATERAL (
        SELECT token, eta, retries, redeliveries, requeues, history, false, NULL, state::text, value, ending, progress,
            started_at, position
        FROM bullwork.ended WHERE key = job.key
        UNION ALL
        SELECT token, CASE WHEN state = 'scheduled' AND rank > 0 THEN bullwork._expected_start(rank, position) ELSE eta END,
            retries, redeliveries, requeues, history, is_revoked, wait, state::text, NULL, NULL, progress,
            started_at, NULL
        FROM bullwork.active WHERE key = job.key
        LIMIT 1
    ) AS rest WHERE job.key = ANY (keys);
END $$;

-- The jobs that have succeeded or are unfinished, in no order. Only the former have a value.
CREATE OR REPLACE FUNCTION bullwork.results(wanted jsonb) RETURNS TABLE (id text, task text, value bytea)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    keys text[] := bullwork._texts(wanted);
BEGIN
    RETURN QUERY SELECT substr(job.key, 17), task, rest.value
    FROM bullwork.jobs AS job, LATERAL (
        SELECT coalesce(value, 'null') AS value FROM bullwork.ended WHERE key = job.key AND state::text = 'success'
        UNION ALL
        SELECT NULL FROM bullwork.active WHERE key = job.key
        LIMIT 1
    ) AS rest WHERE job.key = ANY (keys);
END $$;

CREATE OR REPLACE FUNCTION bullwork.existing(wanted jsonb) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
DECLARE
    keys text[] := bullwork._texts(wanted);
BEGIN
    RETURN QUERY SELECT key FROM bullwork.jobs WHERE key = ANY (keys);
END $$;

-- Those that have ended, or do not exist.
CREATE OR REPLACE FUNCTION bullwork.inactive(wanted jsonb) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT one FROM jsonb_array_elements_text(wanted) AS one
    WHERE (SELECT true FROM bullwork.active WHERE key = one) IS NULL;
END $$;

-- Those that are delayed or held go to the front, the first foremost.
CREATE OR REPLACE FUNCTION bullwork.run_now(q bigint, wanted jsonb) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := bullwork._texts(wanted);
BEGIN
    keys := ARRAY(
        SELECT key FROM (
            SELECT key FROM bullwork.active WHERE key = ANY (keys) AND state::text IN ('scheduled', 'retry')
                AND rank + 0 < bullwork._blocked()
            ORDER BY key FOR UPDATE
        ) AS locked ORDER BY array_position(keys, key)
    );
    PERFORM bullwork._give_turns(keys, true), bullwork._announce('ready', q) WHERE keys <> '{}';
    RETURN cardinality(keys);
END $$;

-- Each report is [key, token, progress, lines]. A job keeps its last `most` lines.
CREATE OR REPLACE FUNCTION bullwork.report(reports jsonb, most bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    one jsonb;
BEGIN
    FOR one IN
        SELECT given FROM jsonb_array_elements(reports) WITH ORDINALITY AS list (given, n) ORDER BY (given ->> 0) COLLATE "C", n
    LOOP
        UPDATE bullwork.active SET progress = coalesce(decode(one ->> 2, 'base64'), progress)
        WHERE key = one ->> 0 AND token = one ->> 1 AND lease_until IS NOT NULL;
        CONTINUE WHEN NOT FOUND OR one -> 3 = '[]';
        INSERT INTO bullwork.logs (key, line) SELECT one ->> 0, jsonb_array_elements_text(one -> 3);
        DELETE FROM bullwork.logs WHERE key = one ->> 0
            AND serial <= (SELECT serial FROM bullwork.logs WHERE key = one ->> 0 ORDER BY serial DESC OFFSET most LIMIT 1);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION bullwork.log_lines(job text) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT line FROM bullwork.logs WHERE key = job ORDER BY serial;
END $$;

CREATE OR REPLACE FUNCTION bullwork._size_of(job text) RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT length(data) FROM bullwork.jobs WHERE key = job), 0)
        + coalesce((SELECT length(value) FROM bullwork.ended WHERE key = job), 0);
END $$;

CREATE OR REPLACE FUNCTION bullwork.owed_follow_ups(q bigint, older_than float8, most bigint)
RETURNS TABLE (id text, size integer) LANGUAGE plpgsql STABLE AS $$
DECLARE
    latest float8 := bullwork._now() - older_than;
BEGIN
    RETURN QUERY SELECT substr(key, 17), bullwork._size_of(key) FROM bullwork.follow_ups
    WHERE queue = q AND since <= latest ORDER BY since LIMIT most;
END $$;

-- `states` has a list of them for each key.
CREATE OR REPLACE FUNCTION bullwork.clear_follow_ups(states jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := ARRAY(SELECT jsonb_object_keys(states));
BEGIN
    DELETE FROM bullwork.follow_ups WHERE key = ANY (keys) AND states -> key ? state::text;
END $$;

-- The ranks that a queue's jobs have in a final state. It takes one step in the index for each, backwards, since
-- the dead entries are those of the oldest jobs.
CREATE OR REPLACE FUNCTION bullwork._ranks(q bigint, final_state bullwork.state) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last bigint := 2;
BEGIN
    LOOP
        SELECT rank INTO last FROM bullwork.ended WHERE queue = q AND state = final_state AND rank < last
        ORDER BY rank DESC LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT last;
    END LOOP;
END $$;

-- The jobs that follow the place `after`, which is [rank, position, serial], in the order of a listing.
CREATE OR REPLACE FUNCTION bullwork._listed(q bigint, listed text, after jsonb, most bigint, only_dead boolean)
RETURNS TABLE (key text, rank bigint, "position" float8, serial bigint) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    in_state bullwork.state := listed;
    after_rank bigint := after -> 0;
    after_position float8 := after -> 1;
    after_serial bigint := after -> 2;
BEGIN
    RETURN QUERY (
        SELECT key, rank, position, serial FROM bullwork.active
        WHERE in_state IN ('pending', 'scheduled', 'retry') AND queue = q AND state = in_state
            AND (rank, position, serial) > (after_rank, after_position, after_serial)
        ORDER BY rank, position, serial LIMIT most
    ) UNION ALL (
        SELECT key, rank, started_at, serial FROM bullwork.active
        WHERE in_state = 'started' AND queue = q AND state = in_state
            AND (started_at, serial) < (after_position, after_serial)
        ORDER BY started_at DESC, serial DESC LIMIT most
    ) UNION ALL (
        -- Jobs that are kept for different times have different ranks, and each rank is in order by itself.
        SELECT older.* FROM bullwork._ranks(q, in_state) AS kept, LATERAL (
            SELECT key, rank, position, serial FROM bullwork.ended
            WHERE queue = q AND state = in_state AND rank = kept AND (position, serial) < (after_position, after_serial)
            ORDER BY position DESC, serial DESC LIMIT most
        ) AS older WHERE kept = 1 OR NOT only_dead ORDER BY position DESC, serial DESC LIMIT most
    );
END $$;

CREATE OR REPLACE FUNCTION bullwork.scan_jobs(q bigint, listed text, after jsonb, most bigint, only_dead boolean)
RETURNS TABLE (task text, rank bigint, "position" float8, serial bigint, id text, size integer)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT (SELECT task FROM bullwork.jobs WHERE key = job.key), rank, position, serial, substr(key, 17),
        bullwork._size_of(key)
    FROM bullwork._listed(q, listed, after, most, only_dead) AS job;
END $$;

-- For a search, in the columns that ../../sql/paging.py reads. The jobs after the first `room` bytes come without
-- their contents. PostgreSQL knows the length of a large value without reading it.
CREATE OR REPLACE FUNCTION bullwork.brief_jobs(q bigint, listed text, after jsonb, most bigint, room bigint)
RETURNS TABLE (
    task text, rank bigint, "position" float8, serial bigint, id text, data bytea, ending bytea, history bytea
) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT task, rank, position, serial, substr(key, 17), CASE WHEN fits THEN data END,
        CASE WHEN fits THEN ending END, CASE WHEN fits THEN history END
    FROM (
        SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size < room AS fits
        FROM bullwork._listed(q, listed, after, most, false) AS job, LATERAL (
            SELECT task, data,
                (SELECT ending FROM bullwork.ended WHERE listed IN ('failure', 'revoked') AND key = job.key),
                (SELECT history FROM bullwork.active WHERE listed NOT IN ('success', 'failure', 'revoked') AND key = job.key)
            FROM bullwork.jobs WHERE key = job.key LIMIT 1
        ) AS contents, LATERAL (SELECT length(data) + coalesce(length(ending), length(history), 0) AS size) AS sized
    ) AS brief;
END $$;
