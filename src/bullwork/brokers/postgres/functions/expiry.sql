-- Deleting what has expired, a slice at a time. Nothing here waits for a lock.

-- Deletes expired ledger groups, limits, dedupe keys and broadcasts. Returns true if more may be left.
CREATE OR REPLACE FUNCTION bullwork.tidy() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    now float8 := bullwork._now();
    groups text[];
    unused text[];
    freed text[];
BEGIN
    groups := ARRAY(
        SELECT name FROM bullwork.ledger_groups WHERE expires_at <= now ORDER BY expires_at LIMIT 1000 FOR UPDATE SKIP LOCKED
    );
    PERFORM bullwork._drop_groups(groups) WHERE groups <> '{}';
    unused := ARRAY(SELECT name FROM bullwork.limits WHERE expires_at <= now ORDER BY expires_at LIMIT 1000 FOR UPDATE SKIP LOCKED);
    DELETE FROM bullwork.limits WHERE name = ANY (unused);
    freed := ARRAY(SELECT name FROM bullwork.dedupe WHERE free_at <= now ORDER BY free_at LIMIT 1000 FOR UPDATE SKIP LOCKED);
    DELETE FROM bullwork.dedupe WHERE name = ANY (freed);
    PERFORM bullwork._forget_broadcasts();
    RETURN 1000 IN (cardinality(groups), cardinality(unused), cardinality(freed));
END $$;

-- Deletes a queue's finished jobs whose time is up.
--
-- The jobs that earlier sweeps deleted stay in the index until a vacuum, and in a large table there are millions of
-- them. So a sweep returns `marks` for the next one to start from. They have, for each state and rank, a position that
-- no job is below.
CREATE OR REPLACE FUNCTION bullwork.sweep(q bigint, old_marks text, OUT has_more boolean, OUT marks text)
LANGUAGE plpgsql AS $$
DECLARE
    now float8 := bullwork._now();
    final_state bullwork.state;
    kept bigint;
    keys text[];
    room integer := 1000;
    oldest float8;
    new_marks jsonb := '{}';
BEGIN
    IF NOT pg_try_advisory_xact_lock(-q) THEN
        SELECT false, old_marks INTO has_more, marks;  -- Another worker is at it.
        RETURN;
    END IF;
    FOREACH final_state IN ARRAY '{success,failure,revoked}'::bullwork.state[] LOOP
        FOR kept IN SELECT rank FROM bullwork._ranks(q, final_state) AS rank WHERE rank < 0 LOOP
            oldest := coalesce((old_marks::jsonb -> concat(final_state, kept))::float8, 0);
            SELECT position INTO oldest FROM bullwork.ended
            WHERE queue = q AND state = final_state AND rank = kept AND position >= oldest ORDER BY position LIMIT 1;
            CONTINUE WHEN NOT FOUND;
            -- A job that ended lately may not be committed yet.
            new_marks := new_marks || jsonb_build_object(concat(final_state, kept), least(oldest, now - 60));
            WITH expired AS (
                DELETE FROM bullwork.ended WHERE ctid = ANY (ARRAY(
                    SELECT ctid FROM bullwork.ended AS job
                    WHERE queue = q AND state = final_state AND rank = kept
                        AND position >= oldest AND position < now + kept / 1000.0::float8
                        AND (SELECT true FROM bullwork.follow_ups WHERE key = job.key) IS NULL
                    ORDER BY position LIMIT room
                )) RETURNING key
            )
            SELECT array_agg(key) INTO keys FROM expired;
            CONTINUE WHEN keys IS NULL;
            PERFORM bullwork._delete_jobs(keys, false);
            PERFORM bullwork._count_successes(q, -cardinality(keys)) WHERE final_state = 'success';
            room := room - cardinality(keys);
        END LOOP;
    END LOOP;
    IF room > 0 AND EXISTS (SELECT FROM bullwork.successes WHERE queue = q OFFSET 1) THEN
        WITH merged AS (DELETE FROM bullwork.successes WHERE queue = q RETURNING count)
        INSERT INTO bullwork.successes (queue, count) SELECT q, sum(count) FROM merged HAVING sum(count) <> 0;
    END IF;
    SELECT room = 0, new_marks INTO has_more, marks;
END $$;
