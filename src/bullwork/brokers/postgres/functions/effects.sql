-- The effects that commit together with a job's ending, as ../../../model/effects.py describes them.
-- The caller has locked the jobs, and `groups` is what `_lock_groups` returned for all their writes.

-- Returns false, and changes nothing, if one of their conditions fails.
CREATE OR REPLACE FUNCTION bullwork._apply_effects(effects jsonb, groups text[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    writes jsonb := effects -> 'writes';
    size bigint;
    existing jsonb;
BEGIN
    IF effects ? 'join' THEN
        IF bullwork.group_size(effects ->> 'join') + 1 >= (effects -> 'complete_at')::bigint THEN
            RETURN false;
        END IF;
    END IF;
    IF NOT bullwork._are_as_expected(writes) THEN
        RETURN false;
    END IF;
    FOR n IN 0 .. jsonb_array_length(writes) - 1 LOOP
        CONTINUE WHEN NOT writes -> n ?| '{puts,deletes,ttl}';
        size := bullwork._apply_write(writes -> n, groups);
    END LOOP;
    FOR n IN 0 .. jsonb_array_length(effects -> 'batches') - 1 LOOP
        existing := bullwork._add_batch(effects -> 'batches' -> n);
    END LOOP;
    RETURN true;
END $$;

-- Stores successes whose effects do not depend on each other, in a few statements for all of them. `writes` is all their
-- writes. Returns false, and changes nothing, if a delivery has lost its job or if any condition of the effects fails.
-- The caller then stores them one by one.
CREATE OR REPLACE FUNCTION bullwork._succeed_together(outcomes jsonb, writes jsonb, kept bigint, groups text[])
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    keys text[];
    tokens jsonb;
    results jsonb;
BEGIN
    SELECT array_agg(one ->> 'key'), jsonb_object_agg(one ->> 'key', one -> 'token'),
        jsonb_object_agg(one ->> 'key', one -> 'value')
    INTO keys, tokens, results FROM jsonb_array_elements(outcomes) AS one;
    IF cardinality(keys) > (
        SELECT count(*) FROM bullwork.active WHERE key = ANY (keys) AND token = tokens ->> key AND lease_until IS NOT NULL
    ) OR EXISTS (
        SELECT FROM (
            SELECT one #>> '{effects,join}' AS name, count(*) AS added, min((one #> '{effects,complete_at}')::bigint) AS size
            FROM jsonb_array_elements(outcomes) AS one WHERE one -> 'effects' ? 'join' GROUP BY 1
        ) AS joins WHERE bullwork.group_size(name) + added >= size
    ) OR NOT bullwork._are_as_expected(writes) THEN
        RETURN false;
    END IF;
    PERFORM bullwork._apply_writes(writes, groups), bullwork._succeed(tokens, results, kept);
    -- The batches of one queue are joined into one.
    PERFORM bullwork._add_batch(head || jsonb_build_object('jobs', jobs)) FROM (
        SELECT head, jsonb_agg(job ORDER BY n) AS jobs FROM (
            SELECT batch - 'jobs' AS head, job, row_number() OVER () AS n
            FROM jsonb_path_query(outcomes, 'strict $[*].effects.batches[*]') AS batch,
                jsonb_array_elements(batch -> 'jobs') AS job
        ) AS new_jobs GROUP BY head ORDER BY min(n)
    ) AS by_queue;
    RETURN true;
END $$;
