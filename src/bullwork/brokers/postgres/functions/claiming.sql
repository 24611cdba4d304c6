-- Finding ready jobs, and leasing them.

CREATE OR REPLACE FUNCTION bullwork._next_expiry(q bigint) RETURNS float8 LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT held_until FROM bullwork.active WHERE queue = q AND held_until IS NOT NULL ORDER BY held_until LIMIT 1);
END $$;

-- Returns a row for each of the queues, in order, that says what a claim has to do there.
--
-- `top_rank` is the highest rank of a pending job. For the queues that are keys of `busy`, it is 1 unless a fair job is
-- pending, since looking for their other jobs would cost as much as claiming them. `line_due_at` is when a line is due
-- or a held job expires, and is NULL if the queue has no lines.
CREATE OR REPLACE FUNCTION bullwork._outlook(wanted jsonb, busy jsonb, due_from float8)
RETURNS TABLE (
    q bigint, is_paused boolean, top_rank bigint, delayed_due_at float8, line_due_at float8, has_order_changes boolean
)
LANGUAGE sql STABLE AS $$
    SELECT q,
        coalesce((SELECT is_paused FROM bullwork.queues WHERE queue = q), false),
        coalesce((
            SELECT rank FROM bullwork.active
            WHERE queue = q AND state = 'pending' AND rank > CASE WHEN busy ? q::text THEN bullwork._fair() ELSE 0 END
            ORDER BY rank DESC LIMIT 1
        ), (busy ? q::text)::integer),
        least(
            (SELECT position FROM bullwork.active
             WHERE queue = q AND state = 'scheduled' AND rank = 0 AND position >= due_from ORDER BY position LIMIT 1),
            (SELECT position FROM bullwork.active
             WHERE queue = q AND state = 'retry' AND rank = 0 AND position >= due_from ORDER BY position LIMIT 1)
        ),
        (SELECT least(due_at, bullwork._next_expiry(q)) FROM bullwork.lines WHERE queue = q ORDER BY due_at LIMIT 1),
        EXISTS (SELECT FROM bullwork.order_changes WHERE queue = q)
    FROM (SELECT one::bigint AS q FROM jsonb_array_elements(wanted) AS one) AS queues
$$;

-- Adds to a claim's request those of a worker's queues that have any rows, in the worker's order. `numbers` is all its
-- queues in rising order, and `places` has the place of each in the worker's order. See ../queue_list.py.
CREATE OR REPLACE FUNCTION bullwork.narrow(request jsonb, numbers bigint[], places bigint[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    began float8 := bullwork._now();
    n integer := 1;
    -- The next queue that has a row in each table, or NULL if there is none.
    with_jobs bigint := -1;
    with_lines bigint := -1;
    with_changes bigint := -1;
    next_queue bigint;
    used integer[] := '{}';
BEGIN
    -- Each step jumps over the worker's idle queues in the indexes, and over other workers' queues in `numbers`.
    WHILE n <= cardinality(numbers) LOOP
        IF with_jobs < numbers[n] THEN
            SELECT queue INTO with_jobs FROM bullwork.active WHERE queue >= numbers[n] ORDER BY queue LIMIT 1;
        END IF;
        IF with_lines < numbers[n] THEN
            SELECT queue INTO with_lines FROM bullwork.lines WHERE queue >= numbers[n] ORDER BY queue LIMIT 1;
        END IF;
        IF with_changes < numbers[n] THEN
            SELECT queue INTO with_changes FROM bullwork.order_changes WHERE queue >= numbers[n] ORDER BY queue LIMIT 1;
        END IF;
        next_queue := least(with_jobs, with_lines, with_changes);
        EXIT WHEN next_queue IS NULL;
        -- This is a binary search for the last number that is not above it.
        n := width_bucket(next_queue, numbers);
        IF numbers[n] = next_queue THEN
            used := used || n;
        END IF;
        n := n + 1;
    END LOOP;
    RETURN request || (
        SELECT jsonb_build_object(
            'queues', coalesce(jsonb_agg(numbers[one]), '[]'), 'places', jsonb_agg(places[one]), 'began', began
        ) FROM (SELECT one FROM unnest(used) AS one ORDER BY places[one]) AS in_order
    );
END $$;

-- The poll of an idle worker, which locks nothing. `due_in` is the seconds until a claim would have something to do, or
-- NULL if there is no such time.
CREATE OR REPLACE FUNCTION bullwork.next_claim(wanted jsonb, OUT due_in float8, OUT entries_read bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    entries_read := bullwork._entries_read();
    due_in := (
        SELECT min(CASE
            WHEN has_order_changes THEN 0 WHEN is_paused THEN delayed_due_at WHEN top_rank > 0 THEN 0
            ELSE least(delayed_due_at, line_due_at)
        END)
        FROM (SELECT * FROM bullwork._outlook(wanted, '{}', 0) OFFSET 0) AS outlook
    ) - bullwork._now();
    entries_read := bullwork._entries_read() - entries_read;
END $$;

-- Makes a slice of the delayed jobs that are due pending. Returns the time up to which none is left.
CREATE OR REPLACE FUNCTION bullwork._promote(q bigint, due_from float8, now float8) RETURNS float8 LANGUAGE plpgsql AS $$
DECLARE
    keys text[];
    latest float8;
BEGIN
    SELECT array_agg(key), max(position) INTO keys, latest FROM (
        SELECT due.* FROM unnest('{scheduled,retry}'::bullwork.state[]) AS waiting, LATERAL (
            SELECT key, position, serial FROM bullwork.active
            WHERE queue = q AND state = waiting AND rank = 0 AND position BETWEEN due_from AND now
            ORDER BY position, serial LIMIT 1000 FOR UPDATE SKIP LOCKED
        ) AS due ORDER BY position, serial LIMIT 1000
    ) AS slice;
    PERFORM bullwork._make_pending(keys, false);
    RETURN CASE WHEN cardinality(keys) = 1000 THEN latest ELSE now END;
END $$;

-- Locks the next pending jobs, and returns their rows in order. `floors` is a list of [rank, front, back] in order of
-- rank. Between the positions -front and back, that rank has only dead index entries, so they are not read.
CREATE OR REPLACE FUNCTION bullwork._pick(q bigint, most integer, floors jsonb) RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    picked tid[] := '{}';
    from_rank bigint := 0;
    from_position float8 := 0;
    next_rank bigint;
BEGIN
    FOR n IN 0 .. coalesce(jsonb_array_length(floors), 0) LOOP
        next_rank := coalesce((floors -> n -> 0)::bigint, bullwork._blocked());
        picked := picked || ARRAY(
            SELECT ctid FROM bullwork.active
            WHERE queue = q AND state = 'pending' AND (rank, position) > (from_rank, from_position) AND rank < next_rank
            ORDER BY rank, position LIMIT most - cardinality(picked) FOR UPDATE SKIP LOCKED
        );
        EXIT WHEN cardinality(picked) = most OR floors -> n IS NULL;
        picked := picked || ARRAY(
            SELECT ctid FROM bullwork.active
            WHERE queue = q AND state = 'pending' AND rank = next_rank AND position < -(floors -> n -> 1)::float8
            ORDER BY position LIMIT most - cardinality(picked) FOR UPDATE SKIP LOCKED
        );
        from_rank := next_rank;
        from_position := floors -> n -> 2;
    END LOOP;
    RETURN picked;
END $$;

-- Returns the first of the rows, up to and including the one whose data fills `room` bytes.
CREATE OR REPLACE FUNCTION bullwork._fit(picked tid[], room bigint) RETURNS tid[] LANGUAGE plpgsql AS $$
BEGIN
    FOR n IN 1 .. cardinality(picked) LOOP
        room := room - (SELECT size FROM bullwork.active WHERE ctid = picked[n]);
        IF room <= 0 THEN
            RETURN picked[1 : n];
        END IF;
    END LOOP;
    RETURN picked;
END $$;

-- Leases up to `want` jobs from the `queues`, taking them in that order. The other keys of the request are:
--
--   token, lease     The deliveries' token, and the seconds for which it owns the jobs.
--   floors, due_from Where to start reading pending and delayed jobs. See ../floors.py.
--   has_lines_lock   Whether the settle in this transaction has locked a queue's lines.
--   unanswered       The tokens of earlier claims whose replies never came.
--   places, began    Added by `narrow`.
--
-- Returns a row for each delivery, in no order. Its `extra` is the JSON of an `_Extras` of ../consumer.py, or NULL for
-- the usual job, which has none. The last row has only `extra`, which is the JSON of a `Claim` of ../floors.py.
CREATE OR REPLACE FUNCTION bullwork.claim(request jsonb) RETURNS TABLE (
    nth_queue integer, rank bigint, "position" float8, id text, task text, data bytea, enqueued_at float8, options bytea,
    eta float8, extra text
) LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    now float8 := bullwork._now();
    wanted integer := request -> 'want';
    new_token text := request ->> 'token';
    lease float8 := request -> 'lease';
    floors jsonb := request -> 'floors';
    due_from float8 := request -> 'due_from';
    has_lines_lock boolean := request -> 'has_lines_lock';
    room bigint := 4 * 1024 * 1024;
    outlook record;
    picked tid[];
    leased_at float8;
    bytes bigint;
    holding text[] := '{}';
    is_cut_short boolean := false;
    has_changes_left boolean := false;
    has_turns boolean;
    has_new_jobs boolean;
    stopped_in integer;
    paused bigint[] := '{}';
    rules jsonb := '{}';
    -- A narrowed request leaves out the queues that had no rows at this time.
    narrowed_at float8 := request -> 'began';
    promoted_to float8 := coalesce(narrowed_at, now);
    looking_since float8 := now;
    looked_for float8 := 0;
    queues_before integer := 0;
    place integer;
BEGIN
    IF request -> 'unanswered' <> '[]' THEN
        PERFORM bullwork._take_back(request -> 'queues', request -> 'unanswered');
    END IF;
    FOR outlook IN SELECT * FROM bullwork._outlook(request -> 'queues', floors, due_from) LOOP
        looked_for := looked_for + bullwork._now() - looking_since;
        place := coalesce((request -> 'places' -> queues_before)::integer, queues_before);
        has_new_jobs := outlook.has_order_changes;
        IF outlook.delayed_due_at <= now THEN
            promoted_to := least(promoted_to, bullwork._promote(outlook.q, due_from, now));
            has_new_jobs := true;
        END IF;
        IF outlook.has_order_changes THEN
            has_changes_left := NOT bullwork._unblock(outlook.q, NOT has_lines_lock) OR has_changes_left;
            has_lines_lock := true;
        END IF;
        IF outlook.is_paused THEN
            paused := paused || outlook.q;
        ELSIF stopped_in IS NULL AND (outlook.top_rank > 0 OR has_new_jobs OR outlook.line_due_at <= now) THEN
            looking_since := bullwork._now();
            IF outlook.line_due_at IS NULL THEN
                IF outlook.top_rank > bullwork._fair() OR has_new_jobs THEN
                    has_turns := bullwork._take_turns(outlook.q, wanted, floors -> outlook.q::text, NOT has_lines_lock);
                    has_lines_lock := has_lines_lock OR has_turns IS NOT NULL;
                    is_cut_short := has_turns IS FALSE;
                END IF;
                picked := CASE WHEN is_cut_short THEN '{}' ELSE bullwork._pick(outlook.q, wanted, floors -> outlook.q::text) END;
            ELSE
                SELECT * INTO picked, is_cut_short
                FROM bullwork._pick_with_lines(outlook.q, wanted, floors -> outlook.q::text, lease, has_lines_lock);
                has_lines_lock := true;
                holding := holding || bullwork._lines_still_holding(picked);
            END IF;
            looked_for := looked_for + bullwork._now() - looking_since;
            bytes := coalesce((SELECT sum(size) FROM bullwork.active WHERE ctid = ANY (picked)), 0);
            IF bytes >= room THEN
                picked := bullwork._fit(picked, room);
            END IF;
            room := room - bytes;
            wanted := wanted - cardinality(picked);
            IF wanted = 0 OR room <= 0 OR is_cut_short OR has_changes_left THEN
                stopped_in := place;
            END IF;
            leased_at := bullwork._now();
            RETURN QUERY
                WITH leased AS (
                    UPDATE bullwork.active
                    SET state = 'started', token = new_token, started_at = leased_at, lease_until = leased_at + lease,
                        suspected_at = NULL
                    WHERE ctid = ANY (picked)
                    RETURNING key, rank, position, eta, CASE
                        WHEN (retries | redeliveries | requeues) <> 0 OR is_revoked OR history IS NOT NULL
                            OR wait IS NOT NULL OR turn_line IS NOT NULL
                        THEN json_build_array(
                            retries, redeliveries, requeues, encode(history, 'hex'), is_revoked, wait, turn_line, turn_place
                        )::text
                    END AS past
                )
                SELECT place, rank, leased.position, substr(leased.key, 17), task, data, enqueued_at, options, eta, past
                FROM leased, LATERAL (
                    SELECT task, data, enqueued_at, options FROM bullwork.jobs WHERE key = leased.key OFFSET 0
                ) AS job;
        END IF;
        IF outlook.line_due_at IS NOT NULL THEN
            rules := rules || bullwork._rules(outlook.q);
        END IF;
        looking_since := bullwork._now();
        queues_before := queues_before + 1;
    END LOOP;
    extra := jsonb_build_object(
        'stopped_in', stopped_in, 'paused', paused, 'rules', rules, 'promoted_to', promoted_to,
        'looked_for', looked_for, 'narrowed_in', now - narrowed_at, 'holding', holding,
        'last_position', nextval('bullwork.positions'),
        -- A snapshot lists an open transaction only if a younger one has ended. Giving this transaction an id makes
        -- sure of that for the next claim.
        'own_transaction', pg_current_xact_id(), 'open_transactions', split_part(pg_current_snapshot()::text, ':', 3)
    );
    RETURN NEXT;
END $$;
