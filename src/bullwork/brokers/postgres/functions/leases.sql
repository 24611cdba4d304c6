-- Renewing leases, and putting back the jobs whose leases have expired.

-- `tokens` has a list of tokens for each job's key. Returns the deliveries that still own their jobs.
CREATE OR REPLACE FUNCTION bullwork.renew(tokens jsonb, lease float8) RETURNS TABLE (job text, owner text, revoked boolean)
LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := ARRAY(SELECT jsonb_object_keys(tokens));
BEGIN
    RETURN QUERY UPDATE bullwork.active SET lease_until = bullwork._now() + lease, suspected_at = NULL
    WHERE key = ANY (keys) AND tokens -> key ? token AND lease_until IS NOT NULL RETURNING key, token, is_revoked;
END $$;

CREATE OR REPLACE FUNCTION bullwork._started(wanted jsonb) RETURNS SETOF bullwork.active LANGUAGE sql STABLE AS $$
    SELECT job.* FROM jsonb_array_elements(wanted) AS q,
        LATERAL (SELECT * FROM bullwork.active WHERE queue = q::bigint AND state = 'started' OFFSET 0) AS job
$$;

-- Puts started jobs back at the front of their queues. The caller has locked them.
CREATE OR REPLACE FUNCTION bullwork._redeliver(keys text[], is_counted boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    returned record;
BEGIN
    FOR returned IN
        WITH jobs AS (
            UPDATE bullwork.active
            SET token = '', turn_line = NULL, turn_place = NULL, redeliveries = redeliveries + is_counted::integer
            WHERE key = ANY (keys) RETURNING queue, key, serial
        )
        SELECT queue, array_agg(key ORDER BY serial) AS keys FROM jobs GROUP BY queue
    LOOP
        PERFORM bullwork._make_pending(returned.keys, true), bullwork._announce('ready', returned.queue);
    END LOOP;
END $$;

-- Puts back the jobs whose leases were first seen expired at least `grace` seconds ago. `watched` is the number of
-- expired leases that are still within that time. `next_end` is the seconds until the first lease ends.
CREATE OR REPLACE FUNCTION bullwork.recover(
    wanted jsonb, grace float8, OUT watched integer, OUT next_end float8, OUT entries_read bigint
) LANGUAGE plpgsql AS $$
DECLARE
    now float8 := bullwork._now();
    read_before bigint := bullwork._entries_read();
    expired text[];
    lapsed text[];
BEGIN
    SELECT (array_agg(key) FILTER (WHERE lease_until < now))[1 : 10000], coalesce(min(lease_until) - now, 'Infinity')
    INTO expired, next_end FROM bullwork._started(wanted);
    entries_read := bullwork._entries_read() - read_before;
    watched := 0;
    IF expired IS NULL THEN
        RETURN;
    END IF;
    expired := ARRAY(SELECT key FROM bullwork.active WHERE key = ANY (expired) AND lease_until < now ORDER BY key FOR UPDATE);
    lapsed := ARRAY(SELECT key FROM bullwork.active WHERE key = ANY (expired) AND suspected_at + grace <= now);
    UPDATE bullwork.active SET suspected_at = now WHERE key = ANY (expired) AND suspected_at IS NULL;
    PERFORM bullwork._redeliver(lapsed, true);
    watched := cardinality(expired) - cardinality(lapsed);
END $$;

-- Renews every lease whose token starts with `holder`. A lease of 0 puts the jobs back, which counts as a redelivery
-- unless it `is_planned`.
CREATE OR REPLACE FUNCTION bullwork.hold_leases(wanted jsonb, holder text, lease float8, is_planned boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := ARRAY(SELECT key FROM bullwork._started(wanted) WHERE starts_with(token, holder));
BEGIN
    WITH held AS (
        UPDATE bullwork.active SET lease_until = bullwork._now() + lease, suspected_at = NULL
        WHERE key = ANY (keys) AND starts_with(token, holder) AND lease_until IS NOT NULL RETURNING key
    )
    SELECT array_agg(key) INTO keys FROM held;
    PERFORM bullwork._redeliver(keys, NOT is_planned) WHERE lease = 0;
END $$;

-- Undoes the claims whose replies were lost, so that their jobs need not wait for a lease to lapse.
CREATE OR REPLACE FUNCTION bullwork._take_back(wanted jsonb, tokens jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := ARRAY(SELECT key FROM bullwork._started(wanted) WHERE tokens ? token);
BEGIN
    keys := ARRAY(
        SELECT key FROM bullwork.active WHERE key = ANY (keys) AND tokens ? token AND lease_until IS NOT NULL
        FOR UPDATE SKIP LOCKED
    );
    UPDATE bullwork.active SET state = 'pending', token = '', lease_until = NULL WHERE key = ANY (keys);
END $$;
