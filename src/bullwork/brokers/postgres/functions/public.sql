-- `bullwork.enqueue` is the one function that users call, and docs/postgresql.md describes it. It checks its arguments
-- by the same rules as ../../../support/checks.py.

CREATE OR REPLACE FUNCTION bullwork._checked_name(what text, given text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    name text := btrim(given, E' \t\r\n');
BEGIN
    IF name IS NULL OR length(name) NOT BETWEEN 1 AND 200 OR name ~ '[\x01-\x1f\x7f]' THEN
        RAISE invalid_parameter_value USING MESSAGE = concat(
            'bullwork.enqueue: ', what, ' must have 1 to 200 characters, and no control characters.'
        );
    END IF;
    RETURN name;
END $$;

CREATE OR REPLACE FUNCTION bullwork.enqueue(
    task text, data jsonb DEFAULT '{}', queue text DEFAULT 'default', namespace text DEFAULT 'bull',
    id text DEFAULT NULL, run_at timestamptz DEFAULT NULL, priority integer DEFAULT NULL, dedupe_key text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    now float8 := bullwork._now();
    payload bytea := convert_to(data::text, 'UTF8');
    problem text;
    q bigint;
    options jsonb;
    traits jsonb;
BEGIN
    task := bullwork._checked_name('task', task);
    queue := bullwork._checked_name('queue', queue);
    namespace := bullwork._checked_name('namespace', namespace);
    id := bullwork._checked_name('id', coalesce(
        id, lpad(to_hex((now * 1000)::bigint), 11, '0') || left(encode(sha256(uuid_send(gen_random_uuid())), 'hex'), 18)
    ));
    IF dedupe_key IS NOT NULL THEN
        dedupe_key := bullwork._checked_name('dedupe_key', dedupe_key);
    END IF;
    problem := CASE
        WHEN data IS NULL THEN 'data is NULL. Leave it out, or give a JSON object of the task''s arguments.'
        WHEN length(payload) > 16 * 1024 * 1024 THEN 'data is larger than the limit of 16 MiB.'
        WHEN queue = 'dead_letter' OR queue ~ '[@,]' THEN 'a queue cannot be called dead_letter, or contain @ or a comma.'
        WHEN id ~ '^[0-9]+$' THEN 'plain numbers are reserved as ids. Add a prefix, as in order-17.'
        WHEN strpos(id, '"') + strpos(id, chr(92)) > 0 THEN 'an id must not contain quotes or backslashes.'
        WHEN priority NOT BETWEEN 1 AND 2097152 THEN 'priority must be from 1, the most urgent, to 2,097,152.'
        WHEN run_at >= '9999-01-01Z' THEN 'run_at must lie before the year 9999.'
    END;
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'bullwork.enqueue: ' || problem;
    END IF;
    q := ('x' || left(encode(sha256(convert_to(namespace || chr(10) || queue, 'UTF8')), 'hex'), 15))::bit(60)::bigint;
    options := jsonb_strip_nulls(jsonb_build_object('priority', priority, 'dedupe_key', dedupe_key));
    traits := jsonb_strip_nulls(jsonb_build_object(
        'priority', priority, 'dedupe_key', bullwork._prefix(q) || dedupe_key,
        'eta', CASE WHEN run_at > clock_timestamp() THEN date_part('epoch', run_at) END
    ));
    RETURN coalesce(bullwork._add_batch(jsonb_build_object(
        'queue', q, 'namespace', namespace, 'name', queue, 'has_dedupe_keys', true,
        'jobs', jsonb_build_array(jsonb_build_array(
            bullwork._prefix(q) || id, task, encode(payload, 'base64'), now,
            encode(convert_to(options::text, 'UTF8'), 'base64'), traits
        ))
    )) ->> id, id);
END $$;
