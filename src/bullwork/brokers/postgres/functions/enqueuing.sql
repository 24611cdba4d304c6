-- Storing new jobs. This may run in a user's transaction, which can stay open for long. So it locks no row that
-- another call would need, other than one with the same id or dedupe key.

-- Takes the dedupe key for the job `taker` if it is free. Returns the job that has it afterwards.
CREATE OR REPLACE FUNCTION bullwork._take_dedupe_key(wanted text, taker text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    held bullwork.dedupe;
BEGIN
    LOOP
        -- An upsert would lock the row of a key that is taken, and its job could then not end.
        INSERT INTO bullwork.dedupe VALUES (wanted, taker) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN taker;
        END IF;
        SELECT * INTO held FROM bullwork.dedupe WHERE name = wanted;
        IF held.free_at <= bullwork._now() OR (held.holder = taker AND held.free_at IS NOT NULL) THEN
            DELETE FROM bullwork.dedupe WHERE name = wanted AND holder = held.holder AND free_at + 0 = held.free_at;
        ELSIF FOUND THEN
            -- Its job may have ended while a debounced call, since rolled back, had the key locked.
            DELETE FROM bullwork.dedupe WHERE name = wanted AND holder = held.holder AND holder <> taker
                AND free_at + 0 IS NULL AND NOT EXISTS (SELECT FROM bullwork.active WHERE key = held.holder);
            IF NOT FOUND THEN
                RETURN held.holder;
            END IF;
        END IF;
    END LOOP;
END $$;

-- Each job is [key, task, data, enqueued_at, options, traits]. Returns false if all of them were there already. Jobs
-- with fair keys or order keys have a statement of their own, so that plain jobs do not pay for them.
CREATE OR REPLACE FUNCTION bullwork._insert_jobs(q bigint, new_jobs jsonb, has_keys boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF has_keys THEN
        RETURN bullwork._insert_keyed_jobs(q, new_jobs);
    END IF;
    WITH stored AS (
        INSERT INTO bullwork.jobs (key, task, data, enqueued_at, options, traits)
        SELECT job ->> 0, job ->> 1, decode(job ->> 2, 'base64'), (job ->> 3)::float8, decode(job ->> 4, 'base64'),
            job -> 5
        FROM jsonb_array_elements(new_jobs) AS job
        ON CONFLICT DO NOTHING
        RETURNING key, length(data) AS size, nextval('bullwork.positions') AS serial, (traits -> 'eta')::float8 AS eta,
            coalesce((traits -> 'priority')::bigint, 2147483648) AS priority, traits ? 'lifo' AS is_lifo
    )
    INSERT INTO bullwork.active (key, queue, size, serial, eta, priority, state, rank, position)
    SELECT key, q, size, serial, eta, priority,
        CASE WHEN eta IS NULL THEN 'pending'::bullwork.state ELSE 'scheduled' END,
        CASE WHEN eta IS NULL THEN priority ELSE 0 END,
        coalesce(eta, CASE WHEN is_lifo THEN -serial ELSE serial END)
    FROM stored;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION bullwork._list_queue(in_namespace text, queue text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM bullwork.queue_names WHERE namespace = in_namespace AND name = queue LIMIT 1;
    IF NOT FOUND THEN
        INSERT INTO bullwork.queue_names (namespace, name) VALUES (in_namespace, queue);
    END IF;
    RETURN true;
END $$;

-- Stores one queue's `Batch` of ../enqueuing.py. For each job whose dedupe key is taken, the result maps its id to that
-- of the job which has the key.
CREATE OR REPLACE FUNCTION bullwork._add_batch(batch jsonb, is_users boolean DEFAULT false) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    q bigint := batch -> 'queue';
    existing jsonb := '{}';
    new_job jsonb;
    dedupe_key text;
    its_holder text;
    has_keys boolean := batch ? 'key_rules';
    -- An assignment costs less than PERFORM, which runs a whole query.
    ignored boolean := bullwork._list_queue(batch ->> 'namespace', batch ->> 'name');
BEGIN
    IF has_keys THEN
        ignored := bullwork._list_key_rules(q, batch -> 'key_rules');
    END IF;
    IF NOT batch ? 'has_dedupe_keys' THEN
        ignored := bullwork._insert_jobs(q, batch -> 'jobs', has_keys) AND bullwork._announce('ready', q);
        RETURN existing;
    END IF;
    FOR new_job IN SELECT jsonb_array_elements(batch -> 'jobs') LOOP
        CONTINUE WHEN EXISTS (SELECT FROM bullwork.jobs WHERE key = new_job ->> 0);
        dedupe_key := new_job -> 5 ->> 'dedupe_key';
        its_holder := CASE
            WHEN new_job -> 5 ? 'likeness' THEN bullwork._merge_or_take_key(dedupe_key, new_job, is_users)
            WHEN dedupe_key IS NOT NULL THEN bullwork._take_dedupe_key(dedupe_key, new_job ->> 0)
        END;
        IF its_holder <> new_job ->> 0 THEN
            existing := existing || jsonb_build_object(substr(new_job ->> 0, 17), substr(its_holder, 17));
        ELSIF bullwork._insert_jobs(q, jsonb_build_array(new_job), has_keys) THEN
            ignored := bullwork._announce('ready', q);
        ELSE
            -- Another producer has just stored a job with this id. Unless that job has this dedupe key too, nothing
            -- would free it.
            DELETE FROM bullwork.dedupe WHERE name = dedupe_key AND NOT EXISTS (
                SELECT FROM bullwork.jobs WHERE key = its_holder AND traits ->> 'dedupe_key' = dedupe_key
            );
        END IF;
    END LOOP;
    RETURN existing;
END $$;

-- Enqueues on bullwork's own connections, which send a batch again after a lost reply. If the batch has a receipt, its
-- first answer is kept for a minute, as a row of `dedupe`.
CREATE OR REPLACE FUNCTION bullwork.add_jobs(batch jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    receipt text := batch ->> 'receipt';
    answer text;
BEGIN
    IF receipt IS NOT NULL THEN
        INSERT INTO bullwork.dedupe VALUES (receipt, '{}', bullwork._now() + 60) ON CONFLICT DO NOTHING;
        IF NOT FOUND THEN
            RETURN coalesce((SELECT holder FROM bullwork.dedupe WHERE name = receipt), '{}');
        END IF;
    END IF;
    answer := bullwork._add_batch(batch);
    IF receipt IS NOT NULL AND answer <> '{}' THEN
        UPDATE bullwork.dedupe SET holder = answer WHERE name = receipt;
    END IF;
    IF batch ? 'key_rules' THEN
        PERFORM bullwork._unblock_if_free((batch -> 'queue')::bigint);
    END IF;
    RETURN answer;
END $$;

-- Enqueues on a user's connection. It takes and returns only text, which every driver can do. `document` is a
-- `_Document` of ../enqueuing.py, and the result is an `Answer`.
CREATE OR REPLACE FUNCTION bullwork.store(document text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    given jsonb := document;
    existing jsonb := '{}';
BEGIN
    IF given ->> 'identity' <> bullwork.identity() THEN
        RETURN jsonb_build_object('stored', false, 'other_database', current_database());
    END IF;
    IF given ? 'writes' AND NOT bullwork._write_for_user(given -> 'writes') THEN
        RETURN '{"stored": false}';
    END IF;
    FOR n IN 0 .. jsonb_array_length(given -> 'batches') - 1 LOOP
        existing := existing || bullwork._add_batch(given -> 'batches' -> n, true);
    END LOOP;
    RETURN jsonb_build_object('existing', existing);
END $$;
