-- Lines of held jobs, as ../../contracts/lines.py describes them.
--
-- A held job is `scheduled`, with its line's key as its rank and its place as its position. So the jobs' one index
-- keeps each line in order, and whatever ends or deletes a job takes it out of its line too. Whoever changes a queue's
-- lines, or claims from a queue that has some, holds the advisory lock whose key is the queue.

-- Takes the lock on a queue's lines, and returns whether it got it. A caller that has another queue's lock must not
-- wait, since that could deadlock.
CREATE OR REPLACE FUNCTION bullwork._lock_lines(q bigint, may_wait boolean) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN pg_try_advisory_xact_lock(q) OR (may_wait AND pg_advisory_xact_lock(q) IS NOT NULL);
END $$;

CREATE OR REPLACE FUNCTION bullwork._first_place(line bullwork.lines) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT position FROM bullwork.active
        WHERE queue = line.queue AND state = 'scheduled' AND rank = line.key AND position >= line.first_place::float8
        ORDER BY position LIMIT 1
    );
END $$;

CREATE OR REPLACE FUNCTION bullwork._has_jobs(line bullwork.lines) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT bullwork._first_place(line) IS NOT NULL
$$;

-- `given` has the line's `name`, `group` and `queue`.
CREATE OR REPLACE FUNCTION bullwork._find_or_make_line(given jsonb, now float8) RETURNS bullwork.lines
LANGUAGE plpgsql AS $$
DECLARE
    line bullwork.lines;
BEGIN
    SELECT * INTO line FROM bullwork.lines WHERE name = given ->> 'name';
    IF NOT FOUND THEN
        INSERT INTO bullwork.lines (name, queue, grp, deadline, due_at)
        VALUES (given ->> 'name', (given -> 'queue')::bigint, given ->> 'group', now, now) RETURNING * INTO line;
    ELSIF line.deadline <= now AND NOT bullwork._has_jobs(line) THEN
        line.credit := 0;  -- It counts as deleted, although no claim has come to do that.
    END IF;
    RETURN line;
END $$;

-- Writes a line's row, and returns the time at which it is due. Lines are served in the order in which they became due.
CREATE OR REPLACE FUNCTION bullwork._save_line(line bullwork.lines, now float8) RETURNS float8 LANGUAGE plpgsql AS $$
DECLARE
    head bigint := bullwork._first_place(line);
BEGIN
    line.due_at := CASE WHEN line.credit > 0 AND head IS NOT NULL THEN least(line.due_at, now) ELSE line.deadline END;
    IF line.has_keys THEN
        PERFORM FROM bullwork.line_keys WHERE line_key = line.key ORDER BY turn DESC LIMIT 1;
        line.has_keys := FOUND;
    END IF;
    UPDATE bullwork.lines
    SET deadline = line.deadline, due_at = line.due_at, credit = line.credit, last_place = line.last_place,
        first_place = coalesce(head, bullwork._keyed_places() + line.last_place), spacing = line.spacing, has_keys = line.has_keys
    WHERE name = line.name;
    RETURN line.due_at;
END $$;

-- Holds jobs in a line, at the `places` that are given under their keys. `owed` is passed on to `_add_line_keys`. The
-- caller has locked the jobs, and saves the line that this returns. A durable job that has waited no longer expires.
CREATE OR REPLACE FUNCTION bullwork._put_in_line(line bullwork.lines, keys text[], places jsonb, owed text[])
RETURNS bullwork.lines LANGUAGE plpgsql AS $$
DECLARE
    lowest bigint;
    highest bigint;
BEGIN
    WITH held AS (
        UPDATE bullwork.active AS job
        SET state = 'scheduled', rank = line.key, eta = NULL,
            position = (places -> key)::float8 + CASE WHEN fair_key IS NULL THEN 0 ELSE bullwork._keyed_places() END,
            held_until = (SELECT (traits -> 'expires_at')::float8 FROM bullwork.jobs WHERE key = job.key AND job.wait IS NULL)
        WHERE key = ANY (keys) RETURNING position
    )
    SELECT min(position), max(position) INTO lowest, highest FROM held;
    line.first_place := least(line.first_place, lowest);
    IF line.has_keys OR highest > bullwork._keyed_places() THEN
        PERFORM bullwork._add_line_keys(line, keys, owed);
        line.has_keys := true;
    END IF;
    RETURN line;
END $$;

-- Moves a held job to the turns of its new fair key. The caller has locked the job, and changed its key.
CREATE OR REPLACE FUNCTION bullwork._rekey_held(job bullwork.active) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    line bullwork.lines;
    places jsonb := jsonb_build_object(job.key, mod(job.position::bigint, bullwork._keyed_places()));
BEGIN
    PERFORM pg_advisory_xact_lock(job.queue);
    SELECT * INTO line FROM bullwork.lines WHERE key = job.rank;
    line := bullwork._put_in_line(line, ARRAY[job.key], places, '{}');
    PERFORM bullwork._save_line(line, bullwork._now());
END $$;

-- Puts jobs in their lines. Each hold is a `_Hold` of ../settling.py, with its job's `key` and `queue` added.
CREATE OR REPLACE FUNCTION bullwork._hold(holds jsonb[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    now float8;
    of_line jsonb[];
    hold jsonb;
    line bullwork.lines;
    places jsonb;
    place bigint;
    keys text[];
    owed text[];
BEGIN
    PERFORM pg_advisory_xact_lock(queue)
    FROM (SELECT DISTINCT (one -> 'queue')::bigint AS queue FROM unnest(holds) AS one ORDER BY 1) AS queues;
    FOR of_line IN
        SELECT array_agg(one ORDER BY n) FROM unnest(holds) WITH ORDINALITY AS given (one, n)
        GROUP BY one ->> 'name' ORDER BY min(n)
    LOOP
        now := bullwork._now();
        line := bullwork._find_or_make_line(of_line[1], now);
        places := '{}';
        keys := '{}';
        owed := '{}';
        FOREACH hold IN ARRAY of_line LOOP
            place := mod((hold -> 'old_place')::bigint, bullwork._keyed_places());
            -- A place beyond the last is from a line of this name that has since been deleted.
            IF place IS NULL OR place > line.last_place THEN
                line.last_place := line.last_place + 1;
                place := line.last_place;
            ELSE
                owed := owed || (hold ->> 'key');
            END IF;
            keys := keys || (hold ->> 'key');
            places := places || jsonb_build_object(hold ->> 'key', place);
            line.spacing := hold -> 'spacing';
            line.deadline := coalesce(now + (hold -> 'delay')::float8, line.deadline);
        END LOOP;
        line := bullwork._put_in_line(line, keys, places, owed);
        PERFORM bullwork._save_line(line, now);
    END LOOP;
    FOR hold IN SELECT DISTINCT jsonb_build_array(one -> 'group', one -> 'rule') FROM unnest(holds) AS one LOOP
        INSERT INTO bullwork.line_rules AS held VALUES (hold ->> 0, hold ->> 1)
        ON CONFLICT (grp) DO UPDATE SET rule = '' WHERE held.rule NOT IN (excluded.rule, '');
    END LOOP;
END $$;

-- Each wake has a line's `name`, `group` and `queue`, a `count` and a `delay`.
CREATE OR REPLACE FUNCTION bullwork.wake(wakes jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    now float8;
    wake jsonb;
    line bullwork.lines;
BEGIN
    -- Claims wait for the lock below, so it must not be kept while the commit is flushed. If a crash loses a wake, the
    -- line still moves on at its deadline.
    PERFORM set_config('synchronous_commit', 'off', true);
    PERFORM pg_advisory_xact_lock(queue)
    FROM (SELECT DISTINCT (one -> 'queue')::bigint AS queue FROM jsonb_array_elements(wakes) AS one ORDER BY 1) AS queues;
    FOR wake IN SELECT jsonb_array_elements(wakes) LOOP
        -- Each has a time of its own, so that the lines become due in this order.
        now := bullwork._now();
        line := bullwork._find_or_make_line(wake, now);
        line.credit := greatest(line.credit, (wake -> 'count')::bigint);
        line.deadline := now + (wake -> 'delay')::float8;
        IF bullwork._save_line(line, now) < line.due_at THEN
            PERFORM bullwork._announce('ready', line.queue);
        END IF;
    END LOOP;
END $$;

-- Makes the jobs pending. Those that were held get a turn.
CREATE OR REPLACE FUNCTION bullwork._give_turns(keys text[], at_front boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE bullwork.active AS job
    SET eta = bullwork._now(), turn_line = (SELECT name FROM bullwork.lines WHERE key = job.rank),
        turn_place = CASE WHEN rank > 0 THEN position END
    WHERE key = ANY (keys);
    PERFORM bullwork._make_pending(keys, at_front);
END $$;

-- Returns the lines that these rows were let out of, if they still hold other jobs.
CREATE OR REPLACE FUNCTION bullwork._lines_still_holding(picked tid[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := ARRAY(SELECT DISTINCT turn_line FROM bullwork.active WHERE ctid = ANY (picked));
BEGIN
    RETURN ARRAY(SELECT name FROM bullwork.lines AS line WHERE name = ANY (names) AND bullwork._has_jobs(line));
END $$;

-- The names of a group's lines go on with a quote, and `#` is the character after that.
CREATE OR REPLACE FUNCTION bullwork._has_lines(of_group text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM bullwork.lines WHERE name > of_group AND name < of_group || '#');
END $$;

-- Makes up to `most` jobs of the due lines pending. Returns true if it stopped early to limit its work.
CREATE OR REPLACE FUNCTION bullwork._let_out(q bigint, most integer, lease float8) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    now float8 := bullwork._now();
    line bullwork.lines;
    keys text[];
    share integer;
    visited integer := 0;
    all_keys text[] := '{}';
    has_idle_keys_left boolean := false;
BEGIN
    FOR line IN SELECT * FROM bullwork.lines WHERE queue = q AND due_at <= now ORDER BY due_at LIMIT 1000 LOOP
        visited := visited + 1;
        share := least(greatest(line.credit, 1), most - cardinality(all_keys));
        IF line.has_keys THEN
            keys := bullwork._take_line_turns(line, share);
            -- A purge can leave more listed keys with no job than one claim passes over.
            has_idle_keys_left := has_idle_keys_left OR (cardinality(keys) < share AND bullwork._is_next_key_idle(line));
        ELSE
            keys := ARRAY(
                SELECT key FROM bullwork.active
                WHERE queue = q AND state = 'scheduled' AND rank = line.key AND position >= line.first_place::float8
                ORDER BY position LIMIT share FOR UPDATE SKIP LOCKED
            );
        END IF;
        IF keys <> '{}' THEN
            all_keys := all_keys || keys;
            line.credit := greatest(line.credit - cardinality(keys), 0);
            line.deadline := now + lease;
            line.due_at := now;
            PERFORM bullwork._save_line(line, now);
            EXIT WHEN cardinality(all_keys) = most;
        ELSIF line.deadline > now OR bullwork._has_jobs(line) THEN
            PERFORM bullwork._save_line(line, now);
        ELSE
            DELETE FROM bullwork.lines WHERE name = line.name;
            IF line.has_keys THEN
                DELETE FROM bullwork.line_keys WHERE line_key = line.key;
            END IF;
            DELETE FROM bullwork.line_rules WHERE grp = line.grp AND NOT bullwork._has_lines(line.grp);
        END IF;
    END LOOP;
    PERFORM bullwork._give_turns(all_keys, true) WHERE all_keys <> '{}';
    RETURN visited = 1000 OR has_idle_keys_left;
END $$;

-- Does what `_pick` does, on a queue that has lines. It first lets jobs out of the lines that are due. A new job whose
-- line already holds others is put in that line instead of being picked. `is_cut_short` says that it stopped early, so
-- another claim should follow.
CREATE OR REPLACE FUNCTION bullwork._pick_with_lines(
    q bigint, most integer, floors jsonb, lease float8, has_other_lock boolean, OUT free tid[], OUT is_cut_short boolean
) LANGUAGE plpgsql AS $$
DECLARE
    expired text[];
    looked_at tid[];
    look integer := most;
    -- How much of the claim is kept for jobs that have rounds, so that lines cannot starve them.
    kept integer;
    joining record;
    line bullwork.lines;
    places jsonb;
    joined integer := 0;
BEGIN
    IF NOT bullwork._lock_lines(q, NOT has_other_lock) THEN
        free := '{}';
        is_cut_short := true;
        RETURN;
    END IF;
    expired := ARRAY(
        SELECT key FROM bullwork.active WHERE queue = q AND held_until <= (SELECT bullwork._now())
        ORDER BY held_until LIMIT 1000 FOR UPDATE SKIP LOCKED
    );
    PERFORM bullwork._give_turns(expired, false) WHERE expired <> '{}';
    kept := (
        SELECT count(*) FROM (
            SELECT FROM bullwork.active WHERE queue = q AND state = 'pending' AND rank > bullwork._fair()
            LIMIT (most + (random() < 0.5)::integer) / 2
        ) AS with_rounds
    );
    is_cut_short := (kept < most AND bullwork._let_out(q, most - kept, lease)) OR cardinality(expired) = 1000;
    PERFORM bullwork._take_turns(q, most, floors, false);
    LOOP
        looked_at := bullwork._pick(q, look, floors);
        FOR joining IN
            SELECT name, array_agg(key ORDER BY rank, position) AS keys FROM (
                SELECT key, rank, position, (SELECT traits ->> 'line' FROM bullwork.jobs WHERE key = job.key) AS name
                FROM bullwork.active AS job WHERE ctid = ANY (looked_at) AND started_at IS NULL AND turn_line IS NULL
                OFFSET 0
            ) AS newcomers WHERE name IS NOT NULL GROUP BY name
        LOOP
            SELECT * INTO line FROM bullwork.lines WHERE name = joining.name;
            CONTINUE WHEN NOT FOUND OR NOT bullwork._has_jobs(line);
            SELECT jsonb_object_agg(key, line.last_place + n) INTO places
            FROM unnest(joining.keys) WITH ORDINALITY AS in_order (key, n);
            line := bullwork._put_in_line(line, joining.keys, places, '{}');
            line.last_place := line.last_place + cardinality(joining.keys);
            joined := joined + cardinality(joining.keys);
            PERFORM bullwork._save_line(line, bullwork._now());
        END LOOP;
        -- A job that has joined a line is in a new row by now.
        free := ARRAY(SELECT ctid FROM bullwork.active WHERE ctid = ANY (looked_at) ORDER BY rank, position LIMIT most);
        EXIT WHEN cardinality(free) = most OR cardinality(looked_at) < look;
        IF joined >= 1000 THEN
            is_cut_short := true;
            RETURN;
        END IF;
        look := most + least(4 * joined, 1000 - joined);
    END LOOP;
    -- The jobs that room was kept for may have joined lines instead.
    is_cut_short := is_cut_short OR (kept > 0 AND joined > 0);
END $$;

-- Returns the rule of each of the queue's groups of lines.
CREATE OR REPLACE FUNCTION bullwork._rules(q bigint) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(grp, rule), '{}') FROM bullwork.line_rules
        WHERE grp > bullwork._prefix(q) AND grp < bullwork._prefix(q) || '~'
    );
END $$;

-- Makes a slice of the group's lines due, starting after the line `after`. Returns the last of them, or NULL once all
-- are done and the new rule is recorded.
CREATE OR REPLACE FUNCTION bullwork.reopen_lines(q bigint, of_group text, after text, new_rule text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    now float8 := bullwork._now();
    names text[];
BEGIN
    PERFORM pg_advisory_xact_lock(q);
    names := ARRAY(SELECT name FROM bullwork.lines WHERE name > after AND name < of_group || '#' ORDER BY name LIMIT 1000);
    UPDATE bullwork.lines SET deadline = least(deadline, now), due_at = least(due_at, now) WHERE name = ANY (names);
    PERFORM bullwork._announce('ready', q);
    IF cardinality(names) < 1000 AND bullwork._has_lines(of_group) THEN
        INSERT INTO bullwork.line_rules VALUES (of_group, new_rule) ON CONFLICT (grp) DO UPDATE SET rule = new_rule;
    END IF;
    RETURN names[1000];
END $$;

-- Estimates when a held job will start. Jobs that have left a line leave gaps in its places, so the first 250 jobs are
-- really counted. Behind them every place counts as taken, which keeps the cost the same for a line of any length.
CREATE OR REPLACE FUNCTION bullwork._expected_start(of_line bigint, place float8) RETURNS float8
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT greatest(deadline, bullwork._now()) + spacing * (
            SELECT count(*) - 1 + place - max(position) FROM (
                SELECT position FROM bullwork.active
                WHERE queue = line.queue AND state = 'scheduled' AND rank = line.key
                    AND position BETWEEN line.first_place::float8 AND place
                ORDER BY position LIMIT 250
            ) AS ahead
        ) FROM bullwork.lines AS line WHERE key = of_line AND spacing > 0
            AND (SELECT turn FROM bullwork.line_keys WHERE line_key = of_line ORDER BY turn DESC LIMIT 1 OFFSET 1) IS NULL
    );
END $$;
