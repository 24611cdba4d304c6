-- Jobs' histories. ../../contracts/histories.py has the rules. A history changes only while its job's row in `active`
-- is locked, as it is for a settle, so a job never starts to wait without seeing an entry that is being added.

CREATE OR REPLACE FUNCTION bullwork._history_length(job text) RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT place FROM bullwork.histories WHERE key = job ORDER BY place DESC LIMIT 1), 0);
END $$;

-- Adds one entry, given as [key, entry's key, value, token, wakes, limit]. Returns the history's length, or the
-- negative number of a `Refusal`.
CREATE OR REPLACE FUNCTION bullwork._append(q bigint, one jsonb) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    job text := one ->> 0;
    its record;
    is_active boolean;
    length integer;
BEGIN
    -- The caller has already locked the job, unless it was enqueued or replayed just now.
    SELECT token, lease_until, state, wait, redeliveries INTO its FROM bullwork.active WHERE key = job FOR UPDATE;
    is_active := FOUND;
    length := bullwork._history_length(job);
    IF NOT is_active AND NOT EXISTS (SELECT FROM bullwork.jobs WHERE key = job) THEN
        RETURN -1;
    ELSIF one ->> 3 <> '' AND (its.lease_until IS NULL OR its.token <> one ->> 3) THEN
        RETURN -2;
    ELSIF NOT is_active OR length >= (one ->> 5)::integer THEN
        RETURN CASE
            WHEN EXISTS (SELECT FROM bullwork.histories WHERE key = job AND entry_key = one ->> 1) THEN length
            WHEN is_active THEN -4 ELSE -3
        END;
    END IF;
    INSERT INTO bullwork.histories VALUES (job, length + 1, one ->> 1, decode(one ->> 2, 'base64'))
    ON CONFLICT (key, entry_key) DO NOTHING;
    IF NOT FOUND THEN
        RETURN length;
    END IF;
    IF one ->> 3 <> '' AND its.redeliveries > 0 THEN
        UPDATE bullwork.active SET redeliveries = 0 WHERE key = job;
    END IF;
    IF one ->> 4 <> '' AND its.state = 'scheduled' AND starts_with(its.wait, one ->> 4) THEN
        UPDATE bullwork.active SET eta = bullwork._now() WHERE key = job;
        PERFORM bullwork._make_pending(ARRAY[job], false), bullwork._announce('ready', q);
    END IF;
    RETURN length + 1;
END $$;

-- Adds the usual kind of entry for many jobs in two statements. `steps` has [entry's key, value, token] under each
-- job's key. Returns the new lengths by key, as JSON. It leaves out any job that needs more than an insert, and the
-- caller then uses `append` for that one.
CREATE OR REPLACE FUNCTION bullwork.append_steps(steps jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    keys text[] := ARRAY(SELECT jsonb_object_keys(steps));
    lengths text;
BEGIN
    keys := ARRAY(
        SELECT key FROM bullwork.active
        WHERE key = ANY (keys) AND token = steps -> key ->> 2 AND lease_until IS NOT NULL AND redeliveries = 0
        ORDER BY key FOR UPDATE
    );
    WITH stored AS (
        INSERT INTO bullwork.histories
        SELECT job, 1 + coalesce((SELECT place FROM bullwork.histories WHERE key = job ORDER BY place DESC LIMIT 1), 0),
            steps -> job ->> 0, decode(steps -> job ->> 1, 'base64')
        FROM unnest(keys) AS job RETURNING key, place
    )
    SELECT json_object_agg(key, place) INTO lengths FROM stored;
    RETURN coalesce(lengths, '{}');
EXCEPTION WHEN unique_violation THEN
    -- One of the entries is a repeat after a lost reply. ON CONFLICT would cost every step another look at the index.
    RETURN '{}';
END $$;

CREATE OR REPLACE FUNCTION bullwork.append(q bigint, appends jsonb) RETURNS SETOF integer LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM bullwork.active WHERE key = ANY (ARRAY(SELECT one ->> 0 FROM jsonb_array_elements(appends) AS one))
    ORDER BY key FOR UPDATE;
    FOR n IN 0 .. jsonb_array_length(appends) - 1 LOOP
        RETURN NEXT bullwork._append(q, appends -> n);
    END LOOP;
END $$;

-- `wanted` is a list of [key, how many entries to skip]. Each entry comes with its job's index in that list. It stops
-- once the entries fill `room` bytes.
CREATE OR REPLACE FUNCTION bullwork.read_histories(wanted jsonb, room bigint) RETURNS TABLE (n integer, entry bytea)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    FOR asked IN 0 .. jsonb_array_length(wanted) - 1 LOOP
        n := asked;
        FOR entry IN
            SELECT value FROM bullwork.histories
            WHERE key = wanted -> asked ->> 0 AND place > (wanted -> asked -> 1)::integer ORDER BY place
        LOOP
            RETURN NEXT;
            room := room - length(entry);
            IF room <= 0 THEN
                RETURN;
            END IF;
        END LOOP;
    END LOOP;
END $$;
