-- Storing the outcomes of deliveries.
--
-- No two calls can deadlock, because each waits for locks only in this order:
--   1. rows of `active`, by key, which is the order in which `key = ANY (...)` visits them;
--   2. groups of the ledger, by name;
--   3. the locks on queues' lines, by queue.
-- Whatever it needs out of that order, it skips if it is locked.

-- Stores plain successes in one statement. `tokens` and `results` are both by the job's key, and a job whose result is
-- null is deleted. Returns the keys of the jobs that their deliveries have lost.
CREATE OR REPLACE FUNCTION bullwork._succeed(tokens jsonb, results jsonb, kept bigint) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    now float8 := bullwork._now();
    keys text[] := ARRAY(SELECT jsonb_object_keys(tokens));
    tally record;
    missing integer := cardinality(keys);
    ignored boolean;
BEGIN
    FOR tally IN
        WITH owned AS (
            DELETE FROM bullwork.active WHERE key = ANY (keys) AND token = tokens ->> key AND lease_until IS NOT NULL
            RETURNING key, queue, serial, token, eta, started_at, retries, redeliveries, requeues, history, progress,
                order_key, decode(results ->> key, 'base64') AS result
        ), stored AS (
            INSERT INTO bullwork.ended (
                key, queue, state, rank, position, serial, token, eta, started_at, retries, redeliveries, requeues,
                history, progress, value
            )
            SELECT key, queue, 'success', kept, now, serial, token, eta, started_at, retries, redeliveries, requeues,
                history, progress, result
            FROM owned WHERE result IS NOT NULL
        )
        SELECT queue, count(*) AS owned, count(result) AS stored, array_agg(key) FILTER (WHERE result IS NULL) AS gone,
            array_agg(order_key) FILTER (WHERE order_key IS NOT NULL) AS order_keys
        FROM owned GROUP BY queue
    LOOP
        missing := missing - tally.owned;
        -- An assignment costs less than PERFORM, which runs a whole query.
        ignored := bullwork._count_successes(tally.queue, tally.stored) IS NULL;
        ignored := bullwork._announce_ending(tally.queue) IS NULL;
        IF tally.order_keys IS NOT NULL THEN
            PERFORM bullwork._note_order_keys(tally.queue, tally.order_keys);
        END IF;
        IF tally.gone IS NOT NULL THEN
            PERFORM bullwork._delete_jobs(tally.gone, false);
            keys := ARRAY(SELECT unnest(keys) EXCEPT SELECT unnest(tally.gone));
        END IF;
    END LOOP;
    IF missing = 0 THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT one FROM unnest(keys) AS one WHERE bullwork._token_of(one) IS DISTINCT FROM tokens ->> one);
END $$;

CREATE OR REPLACE FUNCTION bullwork._token_of(job text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT token FROM bullwork.ended WHERE key = job), (SELECT token FROM bullwork.active WHERE key = job));
END $$;

-- Stores a `Finish` whose delivery owns the job.
CREATE OR REPLACE FUNCTION bullwork._finish(outcome jsonb, kept bigint, groups text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    job bullwork.active;
BEGIN
    DELETE FROM bullwork.active WHERE key = outcome ->> 'key' RETURNING * INTO job;
    job.retries := outcome -> 'retries';
    job.requeues := outcome -> 'requeues';
    job.history := decode(outcome ->> 'history', 'base64');
    PERFORM bullwork._end_job(
        job, (outcome ->> 'state')::bullwork.state, CASE WHEN outcome ? 'is_dead_letter' THEN 1 ELSE kept END,
        decode(outcome ->> 'ending', 'base64'), decode(outcome ->> 'value', 'base64'),
        CASE WHEN outcome ? 'effects' THEN bullwork._apply_effects(outcome -> 'effects', groups) ELSE false END
    );
    IF outcome ? 'is_discarded' THEN
        DELETE FROM bullwork.ended WHERE key = job.key;
        PERFORM bullwork._delete_jobs(ARRAY[job.key], false);
    END IF;
END $$;

-- `tokens` and `results` are for `_succeed`. `others` are the `_Outcome`s of ../settling.py, and `writes` are those of
-- all their effects. Returns the JSON of a `_Reply`.
CREATE OR REPLACE FUNCTION bullwork.settle(tokens jsonb, results jsonb, others jsonb, writes jsonb, kept bigint)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    groups text[];
    independent jsonb;
    has_stored_independent boolean := false;
    outcome jsonb;
    job record;
    due float8;
    unowned text[];
    refused integer[] := '{}';
    revoked integer[] := '{}';
    owed integer[] := '{}';
    fronts text[] := '{}';
    backs text[] := '{}';
    holds jsonb[] := '{}';
    succeeded bigint[] := '{}';
    with_endings bigint[] := '{}';
    with_work bigint[] := '{}';
BEGIN
    IF others = '[]' THEN
        RETURN jsonb_build_object('unowned', bullwork._succeed(tokens, results, kept));
    END IF;
    PERFORM FROM bullwork.active WHERE key = ANY (ARRAY(
        SELECT jsonb_object_keys(tokens) UNION ALL SELECT other ->> 'key' FROM jsonb_array_elements(others) AS other
    )) ORDER BY key FOR UPDATE;
    unowned := CASE WHEN tokens = '{}' THEN '{}' ELSE bullwork._succeed(tokens, results, kept) END;
    groups := CASE WHEN writes <> '[]' THEN bullwork._lock_groups(writes) END;
    independent := jsonb_path_query_array(others, '$[*] ? (exists (@.is_independent))');
    IF independent <> '[]' THEN
        has_stored_independent := bullwork._succeed_together(independent, writes, kept, groups);
    END IF;

    FOR n IN 0 .. jsonb_array_length(others) - 1 LOOP
        outcome := others -> n;
        CONTINUE WHEN has_stored_independent AND outcome ? 'is_independent';
        SELECT key, queue, is_revoked INTO job FROM bullwork.active
        WHERE key = outcome ->> 'key' AND token = outcome ->> 'token' AND lease_until IS NOT NULL;
        IF NOT FOUND THEN
            -- With the same token, this is a repeat of an outcome that is stored.
            IF bullwork._token_of(outcome ->> 'key') IS DISTINCT FROM outcome ->> 'token' THEN
                refused := refused || n;
                CONTINUE;
            END IF;
        ELSIF outcome ? 'ending' THEN
            PERFORM bullwork._finish(outcome, kept, groups);
            with_endings := with_endings || job.queue;
            IF outcome ->> 'state' = 'success' AND NOT outcome ? 'is_discarded' THEN
                succeeded := succeeded || job.queue;
            END IF;
        ELSIF job.is_revoked THEN
            revoked := revoked || n;
        ELSE
            due := bullwork._now() + (outcome -> 'delay')::float8;
            -- A durable job does not wait if its history has gained an entry that the run had not seen.
            IF outcome ? 'seen' AND bullwork._history_length(job.key) > (outcome -> 'seen')::integer THEN
                due := NULL;
            END IF;
            UPDATE bullwork.active
            SET state = (outcome ->> 'state')::bullwork.state, rank = 0, position = coalesce(due, 'Infinity'),
                eta = coalesce(due, eta), retries = (outcome -> 'retries')::integer,
                requeues = (outcome -> 'requeues')::integer, history = decode(outcome ->> 'history', 'base64'),
                wait = outcome ->> 'wait', lease_until = NULL, turn_line = NULL, turn_place = NULL
            WHERE key = job.key;
            IF outcome ? 'hold' THEN
                holds := holds || ((outcome -> 'hold') || jsonb_build_object('key', job.key, 'queue', job.queue));
                CONTINUE;
            END IF;
            with_work := with_work || job.queue;
            IF outcome ? 'at_front' THEN
                fronts := fronts || job.key;
            ELSIF due IS NULL THEN
                backs := backs || job.key;
            END IF;
        END IF;
        IF outcome ? 'effects' THEN
            IF EXISTS (SELECT FROM bullwork.follow_ups WHERE key = outcome ->> 'key') THEN
                owed := owed || n;
            END IF;
        END IF;
    END LOOP;

    PERFORM bullwork._drop_empty_groups(groups) WHERE groups IS NOT NULL;
    PERFORM bullwork._make_pending(fronts, true) WHERE fronts <> '{}';
    PERFORM bullwork._make_pending(backs, false) WHERE backs <> '{}';
    PERFORM bullwork._hold(holds) WHERE cardinality(holds) > 0;
    PERFORM bullwork._count_successes(queue, count(*)) FROM unnest(succeeded) AS queue GROUP BY queue;
    PERFORM bullwork._announce_ending(queue) FROM unnest(with_endings) AS queue GROUP BY queue;
    PERFORM bullwork._announce('ready', queue) FROM unnest(with_work) AS queue GROUP BY queue;
    RETURN jsonb_build_object('unowned', unowned, 'refused', refused, 'revoked', revoked, 'owed', owed);
END $$;
