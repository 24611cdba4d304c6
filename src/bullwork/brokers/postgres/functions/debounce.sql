-- Debounced calls.
--
-- In a user's transaction, the dedupe key's row stays locked until the commit, and so does the job that the call was
-- merged into. Claims skip that job, and a revoke waits for it. A job's ending never waits for the key, as
-- `_free_dedupe_keys` explains.

-- Gives a waiting job the arguments, options and due time of a new call. Returns false, and leaves the job unlocked, if
-- the job has run or its likeness differs from the call's. `is_users` says that this is a user's transaction.
CREATE OR REPLACE FUNCTION bullwork._merge_call(into_key text, new_job jsonb, is_users boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    given jsonb := new_job -> 5;
    new_data bytea := decode(new_job ->> 2, 'base64');
    job bullwork.active;
    due float8;
BEGIN
    SELECT enqueued_at + (given -> 'debounce_max')::float8 INTO due
    FROM bullwork.jobs WHERE key = into_key AND traits ->> 'likeness' = given ->> 'likeness';
    -- Users' transactions that follow each other closely could keep a job locked for ever, so they leave an overdue job
    -- alone.
    IF NOT FOUND OR (is_users AND due <= bullwork._now()) THEN
        RETURN false;
    END IF;
    due := least((given -> 'eta')::float8, due);
    -- A job that is locked is being claimed or ended.
    SELECT * INTO job FROM bullwork.active WHERE key = into_key AND lease_until IS NULL FOR UPDATE SKIP LOCKED;
    IF NOT FOUND OR job.state NOT IN ('pending', 'scheduled')
        OR (job.started_at IS NOT NULL AND NOT (job.state = 'scheduled' AND job.rank > 0))
        OR job.retries + job.redeliveries + job.requeues > 0 OR job.wait IS NOT NULL
        OR EXISTS (SELECT FROM bullwork.histories WHERE key = into_key)
    THEN
        -- Only a rollback of this block gives the lock back.
        RAISE no_data_found;
    END IF;
    UPDATE bullwork.jobs SET data = new_data, options = decode(new_job ->> 4, 'base64'), traits = given
    WHERE key = into_key AND traits ->> 'likeness' = given ->> 'likeness';
    -- Rekeying has changed the likeness since it was read above.
    IF NOT FOUND THEN
        RAISE no_data_found;
    END IF;
    IF job.rank = bullwork._blocked() THEN
        job.eta := due;
    ELSIF (job.state = 'scheduled' AND job.rank = 0) OR (due > bullwork._now() AND job.turn_line IS NULL) THEN
        -- Workers may be sleeping until a later time.
        PERFORM bullwork._announce('ready', job.queue) WHERE job.rank <> 0 OR due < job.position;
        SELECT 'scheduled', 0, due, due, NULL INTO job.state, job.rank, job.position, job.eta, job.started_at;
    END IF;
    UPDATE bullwork.active
    SET size = length(new_data), priority = coalesce((given -> 'priority')::bigint, 2147483648), state = job.state,
        rank = job.rank, position = job.position, eta = job.eta, started_at = job.started_at
    WHERE key = into_key;
    RETURN true;
EXCEPTION WHEN no_data_found OR serialization_failure THEN
    RETURN false;
END $$;

-- Keeps further calls from being merged into these jobs, until `rekey` gives them a likeness again.
CREATE OR REPLACE FUNCTION bullwork.stop_merging(wanted jsonb) RETURNS TABLE (job_key text, job_options bytea)
LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := bullwork._texts(wanted);
BEGIN
    PERFORM FROM bullwork.active WHERE key = ANY (keys) ORDER BY key FOR UPDATE;
    RETURN QUERY UPDATE bullwork.jobs SET traits = traits - 'likeness' WHERE key = ANY (keys) RETURNING key, options;
END $$;

-- Returns the key of the job that is to run this call. If that is the call's own new job, the caller stores it.
CREATE OR REPLACE FUNCTION bullwork._merge_or_take_key(wanted text, new_job jsonb, is_users boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    taker text := new_job ->> 0;
    its_holder text;
BEGIN
    -- The update changes nothing, but makes the calls of one key take turns.
    INSERT INTO bullwork.dedupe AS taken VALUES (wanted, taker) ON CONFLICT (name) DO UPDATE SET holder = taken.holder
    RETURNING holder INTO its_holder;
    IF its_holder <> taker AND NOT bullwork._merge_call(its_holder, new_job, is_users) THEN
        UPDATE bullwork.dedupe SET holder = taker, free_at = NULL WHERE name = wanted;
        RETURN taker;
    END IF;
    RETURN its_holder;
END $$;

-- Frees the dedupe keys of jobs that have ended, now or at the time `at`.
--
-- A key that is locked is skipped, since a debounced call is taking it over. If that call is rolled back, the key's row
-- stays behind, and `_take_dedupe_key` later finds that its job has ended.
CREATE OR REPLACE FUNCTION bullwork._free_dedupe_keys(names text[], holders text[], at float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    freed tid[] := ARRAY(
        SELECT ctid FROM bullwork.dedupe WHERE name = ANY (names) AND holder = ANY (holders) FOR UPDATE SKIP LOCKED
    );
BEGIN
    IF at > bullwork._now() THEN
        UPDATE bullwork.dedupe SET free_at = at WHERE ctid = ANY (freed);
    ELSE
        DELETE FROM bullwork.dedupe WHERE ctid = ANY (freed);
    END IF;
END $$;
