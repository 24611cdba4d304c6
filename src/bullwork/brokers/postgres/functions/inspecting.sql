-- What operators ask about jobs that are slow to move on.

CREATE OR REPLACE FUNCTION bullwork.longest_running(q bigint, most bigint) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT substr(key, 17) FROM bullwork.active WHERE queue = q AND state = 'started'
    ORDER BY started_at, serial LIMIT most;
END $$;

CREATE OR REPLACE FUNCTION bullwork.is_held(job text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT state = 'scheduled' AND rank > 0 AND rank < bullwork._blocked() FROM bullwork.active WHERE key = job),
        false
    );
END $$;
