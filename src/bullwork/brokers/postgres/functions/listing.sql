-- Listing a queue's jobs, a page at a time.

-- Returns the ranks that a queue's jobs have in a final state, with one look at the index for each. It reads backwards,
-- since the dead entries are those of the oldest jobs.
CREATE OR REPLACE FUNCTION bullwork._ranks(q bigint, final_state bullwork.state) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last bigint := 2;
BEGIN
    LOOP
        SELECT rank INTO last FROM bullwork.ended WHERE queue = q AND state = final_state AND rank < last
        ORDER BY rank DESC LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT last;
    END LOOP;
END $$;

-- Returns the jobs in the state `listed` that come after the place `after`, which is [rank, position, serial]. Waiting
-- jobs are listed in the order in which they will run, and the others newest first.
CREATE OR REPLACE FUNCTION bullwork._listed(q bigint, listed text, after jsonb, most bigint, only_dead boolean)
RETURNS TABLE (key text, rank bigint, "position" float8, serial bigint) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    in_state bullwork.state := listed;
    after_rank bigint := after -> 0;
    after_position float8 := after -> 1;
    after_serial bigint := after -> 2;
BEGIN
    RETURN QUERY (
        SELECT key, rank, position, serial FROM bullwork.active
        WHERE in_state IN ('pending', 'scheduled', 'retry') AND queue = q AND state = in_state
            AND (rank, position, serial) > (after_rank, after_position, after_serial)
        ORDER BY rank, position, serial LIMIT most
    ) UNION ALL (
        SELECT key, rank, started_at, serial FROM bullwork.active
        WHERE in_state = 'started' AND queue = q AND state = in_state
            AND (started_at, serial) < (after_position, after_serial)
        ORDER BY started_at DESC, serial DESC LIMIT most
    ) UNION ALL (
        -- Jobs that are kept for different times have different ranks, and each rank is in order by itself.
        SELECT older.* FROM bullwork._ranks(q, in_state) AS kept, LATERAL (
            SELECT key, rank, position, serial FROM bullwork.ended
            WHERE queue = q AND state = in_state AND rank = kept AND (position, serial) < (after_position, after_serial)
            ORDER BY position DESC, serial DESC LIMIT most
        ) AS older WHERE kept = 1 OR NOT only_dead ORDER BY position DESC, serial DESC LIMIT most
    );
END $$;

CREATE OR REPLACE FUNCTION bullwork.scan_jobs(q bigint, listed text, after jsonb, most bigint, only_dead boolean)
RETURNS TABLE (task text, rank bigint, "position" float8, serial bigint, id text, size integer)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT (SELECT task FROM bullwork.jobs WHERE key = job.key), rank, position, serial, substr(key, 17),
        bullwork._size_of(key)
    FROM bullwork._listed(q, listed, after, most, only_dead) AS job;
END $$;

-- Returns jobs for a search, with the columns that ../../sql/paging.py reads. The jobs after the first `room` bytes
-- come without their contents. PostgreSQL knows the length of a large value without reading it.
CREATE OR REPLACE FUNCTION bullwork.brief_jobs(q bigint, listed text, after jsonb, most bigint, room bigint)
RETURNS TABLE (
    task text, rank bigint, "position" float8, serial bigint, id text, data bytea, ending bytea, history bytea
) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT task, rank, position, serial, substr(key, 17), CASE WHEN fits THEN data END,
        CASE WHEN fits THEN ending END, CASE WHEN fits THEN history END
    FROM (
        SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size < room AS fits
        FROM bullwork._listed(q, listed, after, most, false) AS job, LATERAL (
            SELECT task, data,
                (SELECT ending FROM bullwork.ended WHERE listed IN ('failure', 'revoked') AND key = job.key),
                (SELECT history FROM bullwork.active WHERE listed NOT IN ('success', 'failure', 'revoked') AND key = job.key)
            FROM bullwork.jobs WHERE key = job.key LIMIT 1
        ) AS contents, LATERAL (SELECT length(data) + coalesce(length(ending), length(history), 0) AS size) AS sized
    ) AS brief;
END $$;

CREATE OR REPLACE FUNCTION bullwork.longest_running(q bigint, most bigint) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT substr(key, 17) FROM bullwork.active WHERE queue = q AND state = 'started'
    ORDER BY started_at, serial LIMIT most;
END $$;
