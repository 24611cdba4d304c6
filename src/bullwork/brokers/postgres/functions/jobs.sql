-- Jobs by their keys. A STABLE function sees one snapshot throughout, so it never misses a job that is moving
-- between `active` and `ended`.

-- Returns those of the jobs that exist, in no order, with the columns that ../../sql/rows.py reads.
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

-- Returns those of the jobs that have succeeded or are unfinished, in no order. An unfinished one has no value.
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

-- Returns the keys of those of the jobs that have ended or do not exist.
CREATE OR REPLACE FUNCTION bullwork.inactive(wanted jsonb) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT one FROM jsonb_array_elements_text(wanted) AS one
    WHERE (SELECT true FROM bullwork.active WHERE key = one) IS NULL;
END $$;

-- Moves those of the jobs that are delayed or held to the front of their queue, in the order given.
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

-- `states` has a list of states for each key. A job leaves the follow-up list only if it ended in one of them.
CREATE OR REPLACE FUNCTION bullwork.clear_follow_ups(states jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := ARRAY(SELECT jsonb_object_keys(states));
BEGIN
    DELETE FROM bullwork.follow_ups WHERE key = ANY (keys) AND states -> key ? state::text;
END $$;

CREATE OR REPLACE FUNCTION bullwork.is_held(job text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT state = 'scheduled' AND rank > 0 AND rank < bullwork._blocked() FROM bullwork.active WHERE key = job),
        false
    );
END $$;
