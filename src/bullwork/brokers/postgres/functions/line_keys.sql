-- The turns that fair keys take within a line, as ../../contracts/lines.py describes them.
--
-- A line that has a job with a fair key lists its keys in the order of their turns, with '' for the jobs that have
-- none. Whatever ends a job leaves that list alone, so a key may be listed with no job until its turn comes. Such a key
-- is called idle.

-- Lists the fair keys of jobs that have just been put in the line, in the order of `keys`. The jobs in `owed` are back
-- at their old places, so their fair keys go ahead of the others.
CREATE OR REPLACE FUNCTION bullwork._add_line_keys(line bullwork.lines, keys text[], owed text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    ahead CONSTANT bigint := 1::bigint << 62;
BEGIN
    IF NOT line.has_keys AND bullwork._has_held_under(line, '', keys) THEN
        INSERT INTO bullwork.line_keys VALUES (line.key, -ahead, line.key || ' ');
    END IF;
    INSERT INTO bullwork.line_keys AS listed
    SELECT line.key, min(turn), concat(line.key, ' ', fair_key) FROM (
        SELECT (SELECT fair_key FROM bullwork.active WHERE key = one) AS fair_key,
            nextval('bullwork.positions') - CASE WHEN one = ANY (owed) THEN ahead ELSE 0 END AS turn
        FROM unnest(keys) AS one
    ) AS joined GROUP BY fair_key
    ON CONFLICT (name) DO UPDATE SET turn = excluded.turn WHERE listed.turn > excluded.turn;
END $$;

-- Locks and returns the line's first `most` jobs that have the fair key `of_key`, other than those in `taken`.
CREATE OR REPLACE FUNCTION bullwork._held_under(line bullwork.lines, of_key text, most integer, taken text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
    IF of_key = '' THEN
        RETURN ARRAY(
            SELECT key FROM bullwork.active
            WHERE queue = line.queue AND state = 'scheduled' AND rank = line.key AND position >= line.first_place::float8
                AND position < bullwork._keyed_places()::float8 AND key <> ALL (taken)
            ORDER BY position LIMIT most FOR UPDATE SKIP LOCKED
        );
    END IF;
    RETURN ARRAY(
        SELECT key FROM bullwork.active
        WHERE fair_key = of_key AND state = 'scheduled' AND rank = line.key AND position >= line.first_place::float8
            AND position > bullwork._keyed_places()::float8 AND key <> ALL (taken)
        ORDER BY position LIMIT most FOR UPDATE SKIP LOCKED
    );
END $$;

-- Whether the line has any such job. Unlike `_held_under`, it also sees the jobs that another transaction has locked.
CREATE OR REPLACE FUNCTION bullwork._has_held_under(line bullwork.lines, of_key text, taken text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF of_key = '' THEN
        PERFORM FROM bullwork.active
        WHERE queue = line.queue AND state = 'scheduled' AND rank = line.key AND position >= line.first_place::float8
            AND position < bullwork._keyed_places()::float8 AND key <> ALL (taken)
        ORDER BY position LIMIT 1;
    ELSE
        PERFORM FROM bullwork.active
        WHERE fair_key = of_key AND state = 'scheduled' AND rank = line.key AND position >= line.first_place::float8
            AND position > bullwork._keyed_places()::float8 AND key <> ALL (taken)
        ORDER BY position LIMIT 1;
    END IF;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION bullwork._is_next_key_idle(line bullwork.lines) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    next_name text := (SELECT name FROM bullwork.line_keys WHERE line_key = line.key ORDER BY turn LIMIT 1);
BEGIN
    RETURN next_name IS NOT NULL AND NOT bullwork._has_held_under(line, substr(next_name, strpos(next_name, ' ') + 1), '{}');
END $$;

-- Locks up to `most` of the line's jobs, and returns them in the order of their turns.
CREATE OR REPLACE FUNCTION bullwork._take_line_turns(line bullwork.lines, most integer) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    chosen text[] := '{}';
    names text[];
    of_key text;
    jobs text[];
    share integer;
    rounds text[];
    idle_keys integer := 0;
    done_before integer := -1;
BEGIN
    -- A pass does nothing if the list is empty, or if others have locked all the jobs of the keys that it meets.
    WHILE cardinality(chosen) < most AND idle_keys < 1000 AND cardinality(chosen) + idle_keys > done_before LOOP
        done_before := cardinality(chosen) + idle_keys;
        names := ARRAY(SELECT name FROM bullwork.line_keys WHERE line_key = line.key ORDER BY turn LIMIT most - cardinality(chosen));
        -- If there are few keys, each takes several turns in one pass, so that its row is written only once.
        share := (most - cardinality(chosen)) / greatest(cardinality(names), 1);
        rounds := array_fill(NULL::text, ARRAY[share * cardinality(names)]);
        FOR nth_key IN 1 .. cardinality(names) LOOP
            of_key := substr(names[nth_key], strpos(names[nth_key], ' ') + 1);
            jobs := bullwork._held_under(line, of_key, share + 1, chosen);
            FOR nth_round IN 1 .. least(share, cardinality(jobs)) LOOP
                rounds[(nth_round - 1) * cardinality(names) + nth_key] := jobs[nth_round];
            END LOOP;
            IF cardinality(jobs) > share OR bullwork._has_held_under(line, of_key, chosen || jobs) THEN
                UPDATE bullwork.line_keys SET turn = nextval('bullwork.positions') WHERE name = names[nth_key];
            ELSE
                DELETE FROM bullwork.line_keys WHERE name = names[nth_key];
                idle_keys := idle_keys + (jobs = '{}')::integer;
            END IF;
        END LOOP;
        chosen := chosen || array_remove(rounds, NULL);
    END LOOP;
    RETURN chosen;
END $$;
