-- Helpers for all the other files. A function whose name starts with `_` is called only by other functions.
--
-- Some queries have a condition such as `rank + 0 = 1` or `key || '' = x`. That keeps the planner from using an index
-- on that column, so that it uses the one that the query is meant for. `OFFSET 0` likewise keeps it from merging a
-- subquery into the query around it.

CREATE OR REPLACE FUNCTION bullwork._now() RETURNS float8 LANGUAGE sql AS $$
    SELECT date_part('epoch', clock_timestamp())
$$;

-- These are the constants of ../../sql/ranks.py.
CREATE OR REPLACE FUNCTION bullwork._blocked() RETURNS bigint LANGUAGE sql IMMUTABLE AS $$ SELECT 1::bigint << 60 $$;
CREATE OR REPLACE FUNCTION bullwork._fair() RETURNS bigint LANGUAGE sql IMMUTABLE AS $$ SELECT 1::bigint << 32 $$;
CREATE OR REPLACE FUNCTION bullwork._keyed_places() RETURNS bigint LANGUAGE sql IMMUTABLE AS $$ SELECT 1::bigint << 40 $$;

-- What the keys of a queue's jobs start with.
CREATE OR REPLACE FUNCTION bullwork._prefix(queue bigint) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT lpad(to_hex(queue), 15, '0') || ':'
$$;

CREATE OR REPLACE FUNCTION bullwork._texts(list jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT jsonb_array_elements_text(list));
END $$;

-- A counter of the entries that this session has read from the jobs' main index. It includes the dead entries that an
-- old snapshot keeps, but not those that PostgreSQL has marked as gone.
CREATE OR REPLACE FUNCTION bullwork._entries_read() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN pg_stat_get_xact_tuples_returned('bullwork.active_in_order'::regclass);
END $$;

-- Identifies this database, until the server restarts. A stored id would not do, since copies of the database would
-- have it too.
CREATE OR REPLACE FUNCTION bullwork.identity() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN concat(current_database(), '/', extract(epoch FROM pg_postmaster_start_time()));
END $$;

-- Notifies a queue's listeners that jobs are `ready` or have `ended`, unless enough other transactions are notifying.
--
-- Transactions that notify commit one at a time, across the whole server. So of those that began in the same 20 ms and
-- are open together, only one notifies on each channel, and only three in all. Nobody waits for these locks. Whoever
-- gets a notification polls again soon after, and so finds what the other transactions committed.
CREATE OR REPLACE FUNCTION bullwork._announce(kind text, queue bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    channel text := 'bullwork_' || kind || '_' || to_hex(queue);
    moment integer := mod((date_part('epoch', now()) * 50)::bigint, 100000000);
BEGIN
    IF pg_try_advisory_xact_lock(hashtext(channel), moment) AND (
        pg_try_advisory_xact_lock(1651862636, moment) OR pg_try_advisory_xact_lock(1651862637, moment)
        OR pg_try_advisory_xact_lock(1651862638, moment)
    ) THEN
        RETURN pg_notify(channel, '') IS NOT NULL;
    END IF;
    RETURN false;
END $$;

-- Endings are announced only while someone is waiting for a job of the queue.
CREATE OR REPLACE FUNCTION bullwork._announce_ending(queue bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bullwork._announce('ended', queue) FROM bullwork.listeners
    WHERE channel = bullwork._prefix(queue) AND until > bullwork._now();
END $$;

-- Puts the jobs at the front or the back of their queues, in the order given. The caller has locked them, and notifies
-- the workers. A job with a fair key gets a round only if it goes to the back.
CREATE OR REPLACE FUNCTION bullwork._make_pending(keys text[], at_front boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    places jsonb;
    moved integer;
    one text;
BEGIN
    SELECT jsonb_object_agg(key, nextval('bullwork.positions') * CASE WHEN at_front THEN -1 ELSE 1 END) INTO places
    FROM (
        SELECT key FROM unnest(keys) WITH ORDINALITY AS given (key, n) ORDER BY CASE WHEN at_front THEN -n ELSE n END
    ) AS in_order;
    UPDATE bullwork.active
    SET state = 'pending', rank = priority, position = (places -> key)::float8, lease_until = NULL, held_until = NULL
    WHERE key = ANY (keys) AND (at_front OR fair_key IS NULL);
    GET DIAGNOSTICS moved = ROW_COUNT;
    IF moved < cardinality(keys) AND NOT at_front THEN
        FOREACH one IN ARRAY keys LOOP
            UPDATE bullwork.active SET state = 'pending', rank = bullwork._fair() + priority, lease_until = NULL,
                position = bullwork._next_round(queue, bullwork._fair() + priority, fair_key), held_until = NULL
            WHERE key = one AND fair_key || '' IS NOT NULL;
        END LOOP;
    END IF;
END $$;

-- Warnings about the server's settings. Each is the rest of a sentence that starts with the server's name.
CREATE OR REPLACE FUNCTION bullwork.warnings() RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT current_setting('autovacuum')::boolean THEN
        RETURN NEXT 'has autovacuum off, so its tables will grow and claims will slow down. Turn it on.';
    END IF;
    IF current_setting('synchronous_commit') = 'off' THEN
        RETURN NEXT 'has synchronous_commit off, so a crash can lose the newest jobs. Turn it on for this role.';
    END IF;
END $$;
