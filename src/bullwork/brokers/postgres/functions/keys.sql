-- Fair keys and order keys, as contracts/keys.py describes them.
--
-- A transaction that enqueues an ordered job cannot know whether the job ahead will still be there when it commits.
-- So every such job starts blocked, and whoever adds or removes one notes its key in `order_changes`. A note commits
-- together with its change, and only the holder of the queue's lock acts on notes. So nobody waits for an open
-- transaction, and no commit is missed.

-- Being volatile, it sees the rows that the calling statement has stored so far.
CREATE OR REPLACE FUNCTION bullwork._next_round(q bigint, of_rank bigint, of_key text) RETURNS float8 LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce(
        (SELECT position + 2 FROM bullwork.active
         WHERE fair_key = of_key AND state = 'pending' AND rank = of_rank ORDER BY position DESC LIMIT 1),
        (SELECT position + 1 FROM bullwork.active
         WHERE queue = q AND state = 'pending' AND rank = of_rank ORDER BY position LIMIT 1),
        1
    );
END $$;

CREATE OR REPLACE FUNCTION bullwork._note_order_keys(q bigint, order_keys text[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bullwork.order_changes (queue, order_key)
    SELECT q, one FROM unnest(order_keys) WITH ORDINALITY AS given (one, n) WHERE one IS NOT NULL GROUP BY one ORDER BY min(n);
    RETURN FOUND AND bullwork._announce('ready', q);
END $$;

CREATE OR REPLACE FUNCTION bullwork._list_key_rules(q bigint, rules jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bullwork.key_rules (queue, rule) SELECT q, one FROM jsonb_array_elements_text(rules) AS one
    WHERE (SELECT true FROM bullwork.key_rules WHERE queue = q AND rule = one LIMIT 1) IS NULL;
    RETURN true;
END $$;

-- As `_insert_jobs`, for jobs of which some have keys.
CREATE OR REPLACE FUNCTION bullwork._insert_keyed_jobs(q bigint, new_jobs jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    order_keys text[];
BEGIN
    WITH stored AS (
        INSERT INTO bullwork.jobs (key, task, data, enqueued_at, options, traits)
        SELECT job ->> 0, job ->> 1, decode(job ->> 2, 'base64'), (job ->> 3)::float8, decode(job ->> 4, 'base64'),
            job -> 5
        FROM jsonb_array_elements(new_jobs) AS job
        ON CONFLICT DO NOTHING
        RETURNING key, length(data) AS size, nextval('bullwork.positions') AS serial, (traits -> 'eta')::float8 AS eta,
            coalesce((traits -> 'priority')::bigint, 2147483648) AS priority, traits ? 'lifo' AS is_lifo,
            traits ->> 'fair_key' AS fair_key, traits ->> 'order_key' AS order_key
    ), placed AS (
        INSERT INTO bullwork.active (key, queue, size, serial, eta, priority, fair_key, order_key, state, rank, position)
        SELECT key, q, size, serial, eta, priority, fair_key, order_key,
            CASE WHEN eta IS NULL AND order_key IS NULL THEN 'pending'::bullwork.state ELSE 'scheduled' END,
            CASE WHEN order_key IS NOT NULL THEN bullwork._blocked() WHEN eta IS NOT NULL THEN 0
                WHEN fair_key IS NOT NULL THEN bullwork._fair() + priority ELSE priority END,
            CASE WHEN order_key IS NOT NULL THEN serial WHEN eta IS NOT NULL THEN eta
                WHEN fair_key IS NOT NULL THEN bullwork._next_round(q, bullwork._fair() + priority, fair_key)
                WHEN is_lifo THEN -serial ELSE serial END
        FROM stored RETURNING order_key
    )
    SELECT array_agg(order_key) INTO order_keys FROM placed;
    PERFORM bullwork._note_order_keys(q, order_keys);
    RETURN order_keys IS NOT NULL;
END $$;

-- The queue's lock on its lines. Waiting for a second one could deadlock.
CREATE OR REPLACE FUNCTION bullwork._lock_lines(q bigint, may_wait boolean) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN pg_try_advisory_xact_lock(q) OR (may_wait AND pg_advisory_xact_lock(q) IS NOT NULL);
END $$;

-- Blocked jobs, which the caller has locked, join their queue or wait for their ETA.
CREATE OR REPLACE FUNCTION bullwork._release(keys text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    now float8 := bullwork._now();
    delayed text[];
BEGIN
    WITH later AS (UPDATE bullwork.active SET rank = 0, position = eta WHERE key = ANY (keys) AND eta > now RETURNING key)
    SELECT array_agg(key) INTO delayed FROM later;
    IF delayed IS NOT NULL THEN
        keys := ARRAY(SELECT one FROM unnest(keys) AS one WHERE one <> ALL (delayed));
    END IF;
    PERFORM bullwork._make_pending(keys, false);
END $$;

-- Acts on a slice of the notes. False if some may be left.
CREATE OR REPLACE FUNCTION bullwork._unblock(q bigint, may_wait boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    order_keys text[];
    firsts text[];
    locked text[];
BEGIN
    IF NOT bullwork._lock_lines(q, may_wait) THEN
        RETURN false;
    END IF;
    WITH taken AS (
        DELETE FROM bullwork.order_changes
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM bullwork.order_changes WHERE queue = q ORDER BY serial LIMIT 1001))
        RETURNING order_key, serial
    )
    SELECT array_agg(order_key ORDER BY serial) INTO order_keys FROM taken;
    -- This statement begins later, so it sees the changes of all those notes.
    firsts := ARRAY(
        SELECT first.key FROM unnest(order_keys) WITH ORDINALITY AS noted (one, n), LATERAL (
            SELECT key, rank FROM bullwork.active WHERE order_key = one ORDER BY rank, position LIMIT 1
        ) AS first WHERE first.rank = bullwork._blocked() GROUP BY first.key ORDER BY min(n)
    );
    IF firsts <> '{}' THEN
        locked := ARRAY(
            SELECT key FROM bullwork.active WHERE key = ANY (firsts) AND rank + 0 = bullwork._blocked() FOR UPDATE SKIP LOCKED
        );
        IF cardinality(locked) < cardinality(firsts) THEN
            -- A user's transaction may hold these for long, so workers are left to find the new notes by polling.
            INSERT INTO bullwork.order_changes (queue, order_key)
            SELECT q, order_key FROM bullwork.active WHERE key = ANY (firsts) AND key || '' <> ALL (locked);
            firsts := locked;
        END IF;
        PERFORM bullwork._release(firsts), bullwork._announce('ready', q) WHERE firsts <> '{}';
    END IF;
    RETURN coalesce(cardinality(order_keys), 0) <= 1000;
END $$;

-- For a call that is not a claim, so that its caller usually finds a key's first job pending afterwards.
CREATE OR REPLACE FUNCTION bullwork._unblock_if_free(q bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN EXISTS (SELECT FROM bullwork.order_changes WHERE queue = q) THEN bullwork._unblock(q, false) END;
END $$;

CREATE OR REPLACE FUNCTION bullwork.unblock_queues(wanted jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bullwork._unblock_if_free(q::bigint) FROM jsonb_array_elements(wanted) AS q;
END $$;

-- Moves to the front the jobs that a claim of `most` must take. If only one kind is pending, the index has its order.
-- Returns whether it got the queue's lock for that, or NULL if it needed none.
CREATE OR REPLACE FUNCTION bullwork._take_turns(q bigint, most integer, floors jsonb, may_wait boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    picked tid[];
    plain bullwork.active[];
    fair bullwork.active[];
    next_plain integer := 1;
    next_fair integer := 1;
    job bullwork.active;
    its_round float8;
    chosen text[] := '{}';
    is_plain boolean;
BEGIN
    IF NOT EXISTS (SELECT FROM bullwork.active WHERE queue = q AND state = 'pending' AND rank > bullwork._fair()) THEN
        RETURN NULL;
    END IF;
    picked := bullwork._pick(q, 1, floors);
    IF NOT EXISTS (SELECT FROM bullwork.active WHERE ctid = picked[1] AND rank < bullwork._fair()) THEN
        RETURN NULL;
    ELSIF NOT bullwork._lock_lines(q, may_wait) THEN
        RETURN false;
    END IF;
    picked := bullwork._pick(q, most, floors);
    plain := ARRAY(
        SELECT one FROM bullwork.active AS one WHERE ctid = ANY (picked) AND rank < bullwork._fair() ORDER BY rank, position
    );
    fair := ARRAY(
        SELECT one FROM bullwork.active AS one WHERE queue = q AND state = 'pending' AND rank > bullwork._fair()
        ORDER BY rank, position LIMIT most + 1 FOR UPDATE SKIP LOCKED
    );
    its_round := coalesce((SELECT plain_round FROM bullwork.queues WHERE queue = q), 0);
    WHILE next_fair <= cardinality(fair) AND cardinality(chosen) < most LOOP
        job := fair[next_fair];
        is_plain := plain[next_plain].priority < job.priority OR (plain[next_plain].priority = job.priority
            AND coalesce(plain[next_plain].fair_key, plain[next_plain].turn_line) IS NOT NULL);
        IF NOT is_plain AND plain[next_plain].priority = job.priority
            AND NOT (its_round > job.position AND its_round <= job.position + 2)
        THEN
            is_plain := true;
            its_round := job.position + 2;
        END IF;
        IF is_plain THEN
            job := plain[next_plain];
            next_plain := next_plain + 1;
        ELSE
            next_fair := next_fair + 1;
        END IF;
        chosen := chosen || job.key;
    END LOOP;
    INSERT INTO bullwork.queues (queue, plain_round) VALUES (q, CASE WHEN next_fair > cardinality(fair) THEN 0 ELSE its_round END)
    ON CONFLICT (queue) DO UPDATE SET plain_round = excluded.plain_round;
    PERFORM bullwork._make_pending(chosen, true);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION bullwork.key_backlogs(q bigint, most bigint)
RETURNS TABLE (kind text, name text, waiting bigint, since float8) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY WITH backlogs AS MATERIALIZED (
        SELECT keys.kind, substr(keys.name, 17) AS name, count(*) AS waiting,
            min((SELECT enqueued_at FROM bullwork.jobs WHERE key = job.key)) AS since
        FROM bullwork.active AS job, LATERAL (VALUES ('fair', fair_key), ('order', order_key)) AS keys (kind, name)
        WHERE queue = q AND lease_until IS NULL AND keys.name IS NOT NULL GROUP BY 1, 2
    )
    (SELECT * FROM backlogs ORDER BY 3 DESC LIMIT most) UNION (SELECT * FROM backlogs ORDER BY 4 LIMIT most);
END $$;

CREATE OR REPLACE FUNCTION bullwork.listed_key_rules(wanted jsonb) RETURNS TABLE (q bigint, listed text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT DISTINCT queue, rule FROM bullwork.key_rules WHERE queue = ANY (bullwork._texts(wanted)::bigint[]);
END $$;

CREATE OR REPLACE FUNCTION bullwork.forget_key_rule(q bigint, old_rule text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM bullwork.key_rules WHERE queue = q AND rule = old_rule;
    PERFORM bullwork._note_order_keys(q, ARRAY(
        SELECT DISTINCT order_key FROM bullwork.active WHERE queue = q AND state = 'scheduled' AND rank = bullwork._blocked()
    ));
END $$;

-- Each change is [key, options, fair key, order key, likeness].
CREATE OR REPLACE FUNCTION bullwork.rekey(q bigint, changes jsonb, rules jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    change jsonb;
    job bullwork.active;
    has_moved boolean;
    order_keys text[] := '{}';
BEGIN
    PERFORM FROM bullwork.active
    WHERE key = ANY (ARRAY(SELECT one ->> 0 FROM jsonb_array_elements(changes) AS one)) ORDER BY key FOR UPDATE;
    FOR change IN SELECT jsonb_array_elements(changes) LOOP
        SELECT * INTO job FROM bullwork.active WHERE key = change ->> 0;
        CONTINUE WHEN NOT FOUND OR (job.state = 'started' AND job.order_key IS NULL);
        has_moved := (job.rank = bullwork._blocked() OR (job.state = 'pending' AND job.rank > bullwork._fair())) AND (
            job.order_key IS DISTINCT FROM change ->> 3
            OR (job.state = 'pending' AND job.fair_key IS DISTINCT FROM change ->> 2)
        );
        UPDATE bullwork.jobs SET options = decode(change ->> 1, 'base64'), traits = jsonb_strip_nulls(
            coalesce(traits, '{}')
            || jsonb_build_object('fair_key', change -> 2, 'order_key', change -> 3, 'likeness', change -> 4)
        ) WHERE key = job.key;
        UPDATE bullwork.active SET fair_key = change ->> 2, order_key = change ->> 3,
            state = CASE WHEN has_moved THEN 'scheduled' ELSE state END,
            rank = CASE WHEN has_moved THEN bullwork._blocked() ELSE rank END,
            position = CASE WHEN has_moved THEN nextval('bullwork.positions') ELSE position END
        WHERE key = job.key;
        IF has_moved AND coalesce(change ->> 3 = job.order_key, change ->> 3 IS NULL) THEN
            PERFORM bullwork._release(ARRAY[job.key]);
        END IF;
        IF job.state = 'scheduled' AND job.rank NOT IN (0, bullwork._blocked()) AND job.fair_key IS DISTINCT FROM change ->> 2 THEN
            PERFORM bullwork._rekey_held(job);
        END IF;
        order_keys := order_keys || nullif(change ->> 3, job.order_key);
    END LOOP;
    PERFORM bullwork._list_key_rules(q, rules), bullwork._note_order_keys(q, order_keys), bullwork._announce('ready', q);
    PERFORM bullwork._unblock_if_free(q);
END $$;
