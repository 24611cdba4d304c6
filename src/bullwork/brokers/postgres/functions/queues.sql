-- What is known about a queue as a whole.

CREATE OR REPLACE FUNCTION bullwork.list_queues(in_namespace text, names jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bullwork._list_queue(in_namespace, name) FROM jsonb_array_elements_text(names) AS name;
END $$;

CREATE OR REPLACE FUNCTION bullwork.listed_queues(in_namespace text) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT DISTINCT name FROM bullwork.queue_names WHERE namespace = in_namespace;
END $$;

CREATE OR REPLACE FUNCTION bullwork.take_numbers(q bigint, wanted bigint, OUT last bigint) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bullwork.queues AS known (queue, last_number) VALUES (q, wanted)
    ON CONFLICT (queue) DO UPDATE SET last_number = known.last_number + wanted RETURNING last_number INTO last;
END $$;

CREATE OR REPLACE FUNCTION bullwork.set_paused(q bigint, paused boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bullwork.queues (queue, is_paused) VALUES (q, paused) ON CONFLICT (queue) DO UPDATE SET is_paused = paused;
    PERFORM bullwork._announce('ready', q) WHERE NOT paused;
END $$;

-- Returns the time since which the oldest pending job has waited. It checks only the likely ones: the next to run, and
-- among those with no priority the first at the back, the earliest at the front and the first with a round.
CREATE OR REPLACE FUNCTION bullwork._waiting_since(q bigint) RETURNS float8 LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT min(coalesce(eta, (SELECT enqueued_at FROM bullwork.jobs WHERE key = candidate.key))) FROM (
            (SELECT key, eta FROM bullwork.active WHERE queue = q AND state = 'pending' ORDER BY rank, position LIMIT 1)
            UNION ALL
            (SELECT key, eta FROM bullwork.active
             WHERE queue = q AND state = 'pending' AND rank = 2147483648 AND position > 0 ORDER BY position LIMIT 1)
            UNION ALL
            (SELECT key, eta FROM bullwork.active
             WHERE queue = q AND state = 'pending' AND rank = 2147483648 AND position < 0 ORDER BY position DESC LIMIT 1)
            UNION ALL
            (SELECT key, eta FROM bullwork.active
             WHERE queue = q AND state = 'pending' AND rank = bullwork._fair() + 2147483648 ORDER BY position LIMIT 1)
        ) AS candidate
    );
END $$;

-- Returns a row for each queue, in order. `counts` is the JSON of the number of its jobs in each state.
CREATE OR REPLACE FUNCTION bullwork.statuses(wanted jsonb)
RETURNS TABLE (counts text, dead_letters bigint, paused boolean, waiting_since float8) LANGUAGE plpgsql STABLE AS $$
DECLARE
    q bigint;
    found_counts jsonb;
BEGIN
    FOR q IN SELECT jsonb_array_elements_text(wanted) LOOP
        dead_letters := (SELECT count(*) FROM bullwork.ended WHERE queue = q AND state = 'failure' AND rank = 1);
        -- Each state has a count of its own, since GROUP BY takes nearly twice as long for each job.
        found_counts := jsonb_build_object(
            'pending', (SELECT count(*) FROM bullwork.active WHERE queue = q AND state = 'pending'),
            'scheduled', (SELECT count(*) FROM bullwork.active WHERE queue = q AND state = 'scheduled'),
            'started', (SELECT count(*) FROM bullwork.active WHERE queue = q AND state = 'started'),
            'retry', (SELECT count(*) FROM bullwork.active WHERE queue = q AND state = 'retry'),
            'success', (SELECT coalesce(sum(count), 0) FROM bullwork.successes WHERE queue = q),
            'failure', dead_letters + (SELECT count(*) FROM bullwork.ended WHERE queue = q AND state = 'failure' AND rank < 1),
            'revoked', (SELECT count(*) FROM bullwork.ended WHERE queue = q AND state = 'revoked')
        );
        counts := found_counts;
        paused := EXISTS (SELECT FROM bullwork.queues WHERE queue = q AND is_paused);
        waiting_since := CASE WHEN found_counts -> 'pending' <> '0' THEN bullwork._waiting_since(q) END;
        RETURN NEXT;
    END LOOP;
END $$;
