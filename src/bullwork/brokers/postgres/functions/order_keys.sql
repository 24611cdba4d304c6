-- Blocking and unblocking the jobs of an order key. ../../contracts/keys.py has the rules.
--
-- A transaction that enqueues such a job cannot know whether the job ahead will still be there when it commits. So
-- every such job starts blocked, and whoever adds or removes one records its key in `order_changes`, in the same
-- transaction. Only the holder of the lock on the queue's lines acts on those rows. So nobody waits for an open
-- transaction, and no commit is missed.

-- Records that these order keys have gained or lost a job.
CREATE OR REPLACE FUNCTION bullwork._note_order_keys(q bigint, order_keys text[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bullwork.order_changes (queue, order_key)
    SELECT q, one FROM unnest(order_keys) WITH ORDINALITY AS given (one, n) WHERE one IS NOT NULL GROUP BY one ORDER BY min(n);
    RETURN FOUND AND bullwork._announce('ready', q);
END $$;

-- Unblocks jobs that the caller has locked. Each joins its queue, or waits for its ETA.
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

-- Unblocks the first job of each key in a slice of `order_changes`. Returns false if some rows may be left.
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
    -- This statement has a later snapshot, so it sees the jobs of all the transactions that wrote those rows.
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
            -- The keys of locked jobs are recorded again. A user's transaction may hold the locks for long, so this
            -- sends no notification, and workers find the rows by polling.
            INSERT INTO bullwork.order_changes (queue, order_key)
            SELECT q, order_key FROM bullwork.active WHERE key = ANY (firsts) AND key || '' <> ALL (locked);
            firsts := locked;
        END IF;
        PERFORM bullwork._release(firsts), bullwork._announce('ready', q) WHERE firsts <> '{}';
    END IF;
    RETURN coalesce(cardinality(order_keys), 0) <= 1000;
END $$;

-- Lets a call other than a claim unblock jobs if that needs no wait, so that its caller usually finds a key's first job
-- pending afterwards.
CREATE OR REPLACE FUNCTION bullwork._unblock_if_free(q bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN EXISTS (SELECT FROM bullwork.order_changes WHERE queue = q) THEN bullwork._unblock(q, false) END;
END $$;

CREATE OR REPLACE FUNCTION bullwork.unblock_queues(wanted jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bullwork._unblock_if_free(q::bigint) FROM jsonb_array_elements(wanted) AS q;
END $$;
