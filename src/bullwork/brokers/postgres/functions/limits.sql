-- Limits are locked here, changed by ../../permit_rule.py, and saved in the same transaction.

-- Locks the limits. Returns the time, and each limit's state in the order given.
CREATE OR REPLACE FUNCTION bullwork.lock_limits(wanted jsonb, OUT now float8, OUT states bytea[]) LANGUAGE plpgsql AS $$
BEGIN
    -- This commit is not flushed. Storing any job's outcome flushes all the commits before it, so a crash can lose only
    -- the permits of jobs that had not finished.
    PERFORM set_config('synchronous_commit', 'off', true),
        -- A process that freezes before it saves must not keep the others from their limit.
        set_config('idle_in_transaction_session_timeout', '2s', true);
    INSERT INTO bullwork.limits (name) SELECT one FROM jsonb_array_elements_text(wanted) AS one ORDER BY one COLLATE "C"
    ON CONFLICT (name) DO UPDATE SET state = NULL WHERE false;
    now := bullwork._now();
    states := ARRAY(
        SELECT (SELECT state FROM bullwork.limits WHERE name = one AND expires_at + 0 > now)
        FROM jsonb_array_elements_text(wanted) AS one
    );
END $$;

-- `changed` has [state, expires_at] by name. A limit's expiry is only brought forward if it `may_shorten`.
CREATE OR REPLACE FUNCTION bullwork.save_limits(changed jsonb, may_shorten boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY(SELECT jsonb_object_keys(changed));
    now float8 := bullwork._now();
BEGIN
    UPDATE bullwork.limits SET state = decode(changed -> name ->> 0, 'base64'),
        expires_at = greatest((changed -> name -> 1)::float8, CASE WHEN NOT may_shorten THEN expires_at END)
    WHERE name = ANY (names);
    DELETE FROM bullwork.limits WHERE name = ANY (names) AND expires_at + 0 <= now;
END $$;

-- Returns the limits of a namespace whose state contains the bytes `wanted`.
CREATE OR REPLACE FUNCTION bullwork.limits_mentioning(prefix text, wanted bytea) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT name FROM bullwork.limits
    WHERE name > prefix AND name < prefix || '~' AND position(wanted IN state) > 0;
END $$;
