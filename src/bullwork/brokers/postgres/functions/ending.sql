-- Ending, revoking, purging, deleting and replaying jobs.

CREATE OR REPLACE FUNCTION bullwork._count_successes(q bigint, change bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bullwork.successes (queue, count) SELECT q, change WHERE change <> 0;
END $$;

-- Stores the ending of a job that has just been deleted from `active`. `kept` is its rank in `ended`. If the job has a
-- follow-up that is not done yet, it joins the follow-up list.
CREATE OR REPLACE FUNCTION bullwork._end_job(
    job bullwork.active, final_state bullwork.state, kept bigint, ending bytea, result bytea, is_followed_up boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    now float8 := bullwork._now();
    its jsonb := (SELECT traits FROM bullwork.jobs WHERE key = job.key);
BEGIN
    INSERT INTO bullwork.ended (
        key, queue, state, rank, position, serial, token, eta, started_at, retries, redeliveries, requeues, history,
        progress, ending, value, wait
    ) VALUES (
        job.key, job.queue, final_state, kept, now, job.serial, job.token, job.eta, job.started_at, job.retries,
        job.redeliveries, job.requeues, job.history, job.progress, ending, result, left(job.wait, 0)
    );
    IF its ? 'dedupe_key' THEN
        PERFORM bullwork._free_dedupe_keys(ARRAY[its ->> 'dedupe_key'], ARRAY[job.key], (its -> 'dedupe_until')::float8);
    END IF;
    IF job.order_key IS NOT NULL THEN
        PERFORM bullwork._note_order_keys(job.queue, ARRAY[job.order_key]);
    END IF;
    IF its ? 'has_follow_up' AND NOT is_followed_up THEN
        INSERT INTO bullwork.follow_ups VALUES (job.key, job.queue, now, final_state);
    END IF;
END $$;

-- Deletes the rest of what is stored about jobs that have just been deleted from `active` or `ended`.
CREATE OR REPLACE FUNCTION bullwork._delete_jobs(keys text[], frees_dedupe_keys boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    dedupe_keys text[];
BEGIN
    WITH deleted AS (DELETE FROM bullwork.jobs WHERE key = ANY (keys) RETURNING traits ->> 'dedupe_key' AS name)
    SELECT array_agg(name) INTO dedupe_keys FROM deleted WHERE name IS NOT NULL;
    IF frees_dedupe_keys AND dedupe_keys IS NOT NULL THEN
        PERFORM bullwork._free_dedupe_keys(dedupe_keys, keys, NULL);
    END IF;
    DELETE FROM bullwork.logs WHERE key = ANY (keys);
    DELETE FROM bullwork.histories WHERE key = ANY (keys);
END $$;

-- Ends the jobs that are waiting, and marks those that are running. Returns the state that each job had, in order. With
-- `only_in`, a job in any other state is left alone.
CREATE OR REPLACE FUNCTION bullwork.revoke(q bigint, wanted jsonb, kept bigint, ending bytea, only_in text)
RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := bullwork._texts(wanted);
    one text;
    job bullwork.active;
BEGIN
    PERFORM FROM bullwork.active WHERE key = ANY (keys) ORDER BY key FOR UPDATE;
    FOREACH one IN ARRAY keys LOOP
        IF only_in IS NOT NULL THEN
            SELECT * INTO job FROM bullwork.active WHERE key = one;
            IF job.state::text <> only_in THEN
                RETURN NEXT job.state::text;
                CONTINUE;
            END IF;
        END IF;
        DELETE FROM bullwork.active WHERE key = one AND lease_until IS NULL RETURNING * INTO job;
        IF FOUND THEN
            PERFORM bullwork._end_job(job, 'revoked', kept, ending, NULL, false);
        ELSE
            UPDATE bullwork.active SET is_revoked = true WHERE key = one RETURNING * INTO job;
        END IF;
        RETURN NEXT coalesce(job.state, (SELECT state FROM bullwork.ended WHERE key = one))::text;
    END LOOP;
    PERFORM bullwork._announce_ending(q), bullwork._unblock_if_free(q);
END $$;

-- Deletes a slice of the jobs in the state `waiting`, and returns their number. A job that has a follow-up or waits for
-- a child is revoked with `ending` instead, so that the follow-up still happens.
CREATE OR REPLACE FUNCTION bullwork.purge(q bigint, waiting text, most bigint, kept bigint, ending bytea, enqueued_by float8)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    in_state bullwork.state := waiting;
    keys text[] := ARRAY(
        SELECT key FROM bullwork.active AS candidate WHERE queue = q AND state = in_state
            AND (enqueued_by IS NULL OR (SELECT enqueued_at FROM bullwork.jobs WHERE key = candidate.key) <= enqueued_by)
        LIMIT most
    );
    plain text[] := '{}';
    order_keys text[] := '{}';
    job bullwork.active;
    purged integer := 0;
BEGIN
    FOR job IN DELETE FROM bullwork.active WHERE key = ANY (keys) AND lease_until IS NULL RETURNING * LOOP
        purged := purged + 1;
        IF starts_with(job.wait, 'child:') OR (SELECT traits ? 'has_follow_up' FROM bullwork.jobs WHERE key = job.key) THEN
            PERFORM bullwork._end_job(job, 'revoked', kept, ending, NULL, true);
            INSERT INTO bullwork.follow_ups VALUES (job.key, q, bullwork._now(), 'revoked');
        ELSE
            plain := plain || job.key;
            order_keys := order_keys || job.order_key;
        END IF;
    END LOOP;
    PERFORM bullwork._delete_jobs(plain, true), bullwork._announce_ending(q);
    PERFORM bullwork._note_order_keys(q, order_keys);
    PERFORM bullwork._unblock_if_free(q);
    RETURN purged;
END $$;

-- Deletes from `ended` those of the jobs that are dead letters, and returns their rows. Unless `seen` is NULL, it has
-- the time at which each job must have ended, as ../../contracts/endings.py explains.
CREATE OR REPLACE FUNCTION bullwork._take_dead_letters(keys text[], seen jsonb) RETURNS SETOF bullwork.ended
LANGUAGE plpgsql AS $$
DECLARE
    job bullwork.ended;
BEGIN
    FOR job IN
        DELETE FROM bullwork.ended WHERE key = ANY (keys) AND rank + 0 = 1
            AND (seen IS NULL OR abs(position - (seen -> key)::float8) < 1e-5)
        RETURNING *
    LOOP
        DELETE FROM bullwork.follow_ups WHERE key = job.key;
        RETURN NEXT job;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION bullwork.delete_dead_letters(q bigint, wanted jsonb, seen jsonb) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := ARRAY(SELECT key FROM bullwork._take_dead_letters(bullwork._texts(wanted), seen));
BEGIN
    PERFORM bullwork._delete_jobs(keys, true);
    RETURN cardinality(keys);
END $$;

-- Each job comes back as a blocked one. Those that have no order key are then made pending together.
CREATE OR REPLACE FUNCTION bullwork.replay(q bigint, wanted jsonb, seen jsonb) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := bullwork._texts(wanted);
    dead bullwork.ended;
    job record;
    replayed integer := 0;
    unordered text[] := '{}';
BEGIN
    FOR dead IN SELECT * FROM bullwork._take_dead_letters(keys, seen) ORDER BY array_position(keys, key) LOOP
        SELECT length(data) AS size, coalesce((traits -> 'priority')::bigint, 2147483648) AS priority,
            traits ->> 'dedupe_key' AS dedupe_key, traits ->> 'fair_key' AS fair_key, traits ->> 'order_key' AS order_key
        INTO job FROM bullwork.jobs WHERE key = dead.key;
        INSERT INTO bullwork.active (
            key, queue, state, rank, priority, position, serial, size, eta, fair_key, order_key, wait
        ) VALUES (
            dead.key, q, 'scheduled', bullwork._blocked(), job.priority, nextval('bullwork.positions'), dead.serial, job.size,
            bullwork._now(), job.fair_key, job.order_key, dead.wait
        );
        IF job.order_key IS NULL THEN
            unordered := unordered || dead.key;
        ELSE
            PERFORM bullwork._note_order_keys(q, ARRAY[job.order_key]);
        END IF;
        PERFORM bullwork._take_dedupe_key(job.dedupe_key, dead.key) WHERE job.dedupe_key IS NOT NULL;
        replayed := replayed + 1;
    END LOOP;
    PERFORM bullwork._make_pending(unordered, false), bullwork._announce('ready', q), bullwork._unblock_if_free(q);
    RETURN replayed;
END $$;
