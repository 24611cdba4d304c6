-- What fair keys and order keys share: storing jobs that have them, counting those jobs, and changing their keys.
-- ../../contracts/keys.py has the rules.

CREATE OR REPLACE FUNCTION bullwork._list_key_rules(q bigint, rules jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bullwork.key_rules (queue, rule) SELECT q, one FROM jsonb_array_elements_text(rules) AS one
    WHERE (SELECT true FROM bullwork.key_rules WHERE queue = q AND rule = one LIMIT 1) IS NULL;
    RETURN true;
END $$;

-- Does what `_insert_jobs` does, for a batch in which some jobs have a fair key or an order key.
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

-- Returns the `most` keys with the most waiting jobs, and the `most` keys whose jobs have waited longest.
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

-- This ends a change of keys, so it also unblocks the jobs that `rekey` has left first in their order keys.
CREATE OR REPLACE FUNCTION bullwork.forget_key_rule(q bigint, old_rule text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM bullwork.key_rules WHERE queue = q AND rule = old_rule;
    PERFORM bullwork._note_order_keys(q, ARRAY(
        SELECT DISTINCT order_key FROM bullwork.active WHERE queue = q AND state = 'scheduled' AND rank = bullwork._blocked()
    ));
END $$;

-- Gives jobs new keys. Each change is [key, options, fair key, order key, likeness].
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
