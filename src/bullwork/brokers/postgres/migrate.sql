-- Makes bullwork's schema, or brings it up to version {latest}. It is one statement, and safe to run again.
DO $migrate$
DECLARE
    found_version integer := 0;
    found_revision integer := 0;
    usual_lock_timeout text := current_setting('lock_timeout');
    usual_search_path text := current_setting('search_path');
    entry record;
BEGIN
    PERFORM pg_advisory_xact_lock(1651862635, 0);
    IF EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = 'bullwork' AND tablename = 'schema_version') THEN
        SELECT version, revision INTO found_version, found_revision FROM bullwork.schema_version;
    END IF;
    IF found_version > {latest} THEN
        RAISE USING MESSAGE = concat(
            'The schema bullwork has version ', found_version, ', and this script knows only up to {latest}. Upgrade bullwork.'
        );
    ELSIF found_version = {latest} AND found_revision >= {revision} THEN
        RETURN;
    END IF;
    -- If this waited for an open transaction, every other call would queue behind it. So it fails instead, and is run
    -- again.
    PERFORM set_config('lock_timeout', '200ms', true);
    -- With this path, here and in the functions, none of the user's objects can take the place of a built-in one.
    PERFORM set_config('search_path', 'pg_catalog, pg_temp', true);
    -- IF NOT EXISTS would need the right to create a schema even when there is one.
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = 'bullwork') THEN
        CREATE SCHEMA bullwork;
    END IF;

{migrations}
{functions}
    -- A queue's tables swing between empty and huge, so their statistics are often far off. With the other ways of
    -- reading turned off, each query has only one possible plan, which is made once. JIT is off too, since PostgreSQL
    -- gives a huge cost to any step that is turned off but unavoidable, and would then compile the query.
    FOR entry IN
        SELECT oid::regprocedure AS signature, proname AS name FROM pg_catalog.pg_proc
        WHERE pronamespace = 'bullwork'::regnamespace AND NOT starts_with(proname, '_')
    LOOP
        EXECUTE concat(
            'ALTER FUNCTION ', entry.signature, ' SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off '
            'SET jit = off SET plan_cache_mode = force_generic_plan SET search_path = pg_catalog, pg_temp'
        );
        -- A call that has waited this long for a lock lets go of its connection and its own locks, and tries again. The wait
        -- is short for the calls that a user's open transaction can hold up. A call inside such a transaction just waits.
        IF entry.name NOT IN ('store', 'enqueue', 'identity') THEN
            EXECUTE concat('ALTER FUNCTION ', entry.signature, ' SET lock_timeout = ', CASE
                WHEN entry.name IN ('add_jobs', 'revoke', 'run_now', 'purge', 'replay', 'rekey', 'stop_merging') THEN 200
                ELSE 3000
            END);
        END IF;
    END LOOP;
    UPDATE bullwork.schema_version SET version = {latest}, revision = {revision};
    PERFORM set_config('lock_timeout', usual_lock_timeout, true), set_config('search_path', usual_search_path, true);
END $migrate$;
