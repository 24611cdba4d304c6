-- Makes bullwork's schema, or brings it up to version {latest}. It is one statement, and safe to run again.
DO $migrate$
DECLARE
    found_version integer := 0;
    usual_lock_timeout text := current_setting('lock_timeout');
    entry record;
BEGIN
    PERFORM pg_advisory_xact_lock(1651862635, 0);
    IF EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = 'bullwork' AND tablename = 'schema_version') THEN
        SELECT version INTO found_version FROM bullwork.schema_version;
    END IF;
    IF found_version > {latest} THEN
        RAISE USING MESSAGE = concat(
            'The schema bullwork has version ', found_version, ', and this script knows only up to {latest}. Upgrade bullwork.'
        );
    ELSIF found_version = {latest} THEN
        RETURN;
    END IF;
    -- Everyone else would queue behind a migration that waits for an open transaction. So it fails, to be run again.
    PERFORM set_config('lock_timeout', '200ms', true);
    -- IF NOT EXISTS would need the right to create a schema even when there is one.
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = 'bullwork') THEN
        CREATE SCHEMA bullwork;
    END IF;

{migrations}
{functions}
    -- A queue's tables swing between empty and huge, so their statistics are often far off. With the other ways of reading
    -- turned off, each query has one plan, which is made once. JIT would take the steps that are ruled out for costly ones.
    FOR entry IN
        SELECT oid::regprocedure AS signature, proname AS name FROM pg_catalog.pg_proc
        WHERE pronamespace = 'bullwork'::regnamespace AND NOT starts_with(proname, '_')
    LOOP
        EXECUTE concat(
            'ALTER FUNCTION ', entry.signature, ' SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off '
            'SET jit = off SET plan_cache_mode = force_generic_plan'
        );
        -- A call that meets a lock gives its connection to others, and tries again. A user's transaction just waits.
        IF entry.name NOT IN ('store', 'enqueue', 'identity') THEN
            EXECUTE concat(
                'ALTER FUNCTION ', entry.signature, ' SET lock_timeout = ', CASE entry.name WHEN 'add_jobs' THEN 200 ELSE 3000 END
            );
        END IF;
    END LOOP;
    UPDATE bullwork.schema_version SET version = {latest};
    PERFORM set_config('lock_timeout', usual_lock_timeout, true);
END $migrate$;
