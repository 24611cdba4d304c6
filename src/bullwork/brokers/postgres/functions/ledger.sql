-- The ledger. A write is a `Change` of ../ledger.py. Locking a group's row in `ledger_groups` locks all its entries.

CREATE OR REPLACE FUNCTION bullwork._has_expired(of_group text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT expires_at FROM bullwork.ledger_groups WHERE name = of_group) <= bullwork._now(), false);
END $$;

CREATE OR REPLACE FUNCTION bullwork.group_size(of_group text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN bullwork._has_expired(of_group) THEN 0 ELSE
        coalesce((SELECT size FROM bullwork.ledger_groups WHERE name = of_group), 0)
        + (SELECT count(*) FROM bullwork.ledger_additions WHERE grp = of_group)
    END;
END $$;

-- Each request is [group, keys]. Returns the values of all the keys, in one list.
CREATE OR REPLACE FUNCTION bullwork.read_ledger(requests jsonb, OUT now float8, OUT found_values bytea[])
LANGUAGE plpgsql STABLE AS $$
BEGIN
    now := bullwork._now();
    found_values := ARRAY(
        SELECT (SELECT value FROM bullwork.ledger_entries WHERE grp = request.grp AND key = wanted)
        FROM (
            SELECT CASE WHEN NOT bullwork._has_expired(one ->> 0) THEN one ->> 0 END AS grp, one -> 1 AS keys
            FROM jsonb_array_elements(requests) AS one OFFSET 0
        ) AS request, jsonb_array_elements_text(request.keys) AS wanted
    );
END $$;

CREATE OR REPLACE FUNCTION bullwork.scan_group(of_group text, start text, most bigint)
RETURNS TABLE (found_key text, found_value bytea) LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT bullwork._has_expired(of_group) THEN
        RETURN QUERY SELECT key, value FROM bullwork.ledger_entries WHERE grp = of_group AND key >= start
        ORDER BY key LIMIT most;
    END IF;
END $$;

-- Deletes the entries of groups that the caller has locked.
CREATE OR REPLACE FUNCTION bullwork._empty_groups(names text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- This is one statement, so that an entry and its row in `ledger_additions` both go or both stay.
    WITH entries AS (DELETE FROM bullwork.ledger_entries WHERE grp = ANY (names))
    DELETE FROM bullwork.ledger_additions WHERE grp = ANY (names);
END $$;

CREATE OR REPLACE FUNCTION bullwork._drop_groups(names text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bullwork._empty_groups(names);
    DELETE FROM bullwork.ledger_groups WHERE name = ANY (names);
END $$;

-- Locks the groups of the writes, empties those that have expired, and returns their names. It skips a group that does
-- not exist, unless a write puts or expects something there. Such a group gets an empty row to lock, so the caller must
-- end with `_drop_empty_groups`.
CREATE OR REPLACE FUNCTION bullwork._lock_groups(writes jsonb) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    names text[];
    expired text[];
    now float8;
BEGIN
    names := ARRAY(
        SELECT DISTINCT (one ->> 'group') COLLATE "C" FROM jsonb_array_elements(writes) AS one
        WHERE one ?| '{puts,expect}' OR (SELECT true FROM bullwork.ledger_entries WHERE grp = one ->> 'group' LIMIT 1)
        ORDER BY 1
    );
    -- An existing row is locked, although the update's condition is false.
    INSERT INTO bullwork.ledger_groups (name) SELECT unnest(names) ON CONFLICT (name) DO UPDATE SET size = 0 WHERE false;
    now := bullwork._now();
    WITH emptied AS (
        UPDATE bullwork.ledger_groups SET size = 0, expires_at = NULL WHERE name = ANY (names) AND expires_at + 0 <= now
        RETURNING name
    )
    SELECT array_agg(name) INTO expired FROM emptied;
    IF expired IS NOT NULL THEN
        PERFORM bullwork._empty_groups(expired);
    END IF;
    RETURN names;
END $$;

CREATE OR REPLACE FUNCTION bullwork._drop_empty_groups(names text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM bullwork.ledger_groups WHERE name = ANY (names) AND size = 0;
END $$;

CREATE OR REPLACE FUNCTION bullwork._are_as_expected(writes jsonb) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM jsonb_array_elements(writes) AS one, jsonb_each_text(one -> 'expect') AS expected
        WHERE decode(expected.value, 'base64') IS DISTINCT FROM (
            SELECT value FROM bullwork.ledger_entries WHERE grp = one ->> 'group' AND key = expected.key
        )
    );
END $$;

-- Applies a write without checking what it expects, and returns the group's new size. `locked` is from `_lock_groups`.
CREATE OR REPLACE FUNCTION bullwork._apply_write(one jsonb, locked text[]) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    of_group text := one ->> 'group';
    puts jsonb := one -> 'puts';
    ttl float8 := one ->> 'ttl';
    change bigint := 0;
    deleted bigint;
    new_size bigint;
BEGIN
    IF of_group <> ALL (locked) THEN
        RETURN 0;
    END IF;
    IF puts IS NOT NULL THEN
        WITH added AS (
            INSERT INTO bullwork.ledger_entries AS entry
            SELECT of_group, key, decode(value, 'base64') FROM jsonb_each_text(puts)
            ON CONFLICT (grp, key) DO UPDATE SET value = excluded.value WHERE NOT one ? 'keep_existing'
            -- An upsert locks a row that it updates, so only a new row has an xmax of 0.
            RETURNING entry.xmax = 0 AS is_new
        )
        SELECT count(*) INTO change FROM added WHERE is_new;
    END IF;
    IF one ? 'deletes' THEN
        DELETE FROM bullwork.ledger_entries WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM bullwork.ledger_entries WHERE grp = of_group AND key = unwanted)
            FROM jsonb_array_elements_text(one -> 'deletes') AS unwanted
        ));
        GET DIAGNOSTICS deleted = ROW_COUNT;
        change := change - deleted;
    END IF;
    -- The additions are counted after the deletions, which may have removed some of their entries.
    WITH counted AS (DELETE FROM bullwork.ledger_additions WHERE grp = of_group RETURNING 1)
    SELECT change + (SELECT count(*) FROM counted), size INTO change, new_size
    FROM bullwork.ledger_groups WHERE name = of_group;
    new_size := new_size + change;
    IF change <> 0 OR ttl IS NOT NULL THEN
        UPDATE bullwork.ledger_groups SET size = new_size, expires_at = CASE
            WHEN new_size = 0 OR ttl = 'Infinity' THEN NULL ELSE coalesce(bullwork._now() + ttl, expires_at)
        END WHERE name = of_group;
    END IF;
    RETURN new_size;
END $$;

-- Does what `_apply_write` would do with each of the writes, no two of which change the same key. One statement serves
-- all the groups in which entries are only put.
CREATE OR REPLACE FUNCTION bullwork._apply_writes(writes jsonb, locked text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    other_groups jsonb := coalesce((
        SELECT jsonb_object_agg(one ->> 'group', true) FROM jsonb_array_elements(writes) AS one
        WHERE one ?| '{deletes,ttl}'
    ), '{}');
    growth jsonb;
BEGIN
    WITH puts AS (
        SELECT one ->> 'group' AS grp, put.key, decode(put.value, 'base64') AS value, one ? 'keep_existing' AS keeps_existing
        FROM jsonb_array_elements(writes) AS one, jsonb_each_text(one -> 'puts') AS put
        WHERE NOT other_groups ? (one ->> 'group')
    ), added AS (
        INSERT INTO bullwork.ledger_entries SELECT grp, key, value FROM puts WHERE keeps_existing
        ON CONFLICT DO NOTHING RETURNING grp
    ), replaced AS (
        INSERT INTO bullwork.ledger_entries AS entry SELECT grp, key, value FROM puts WHERE NOT keeps_existing
        ON CONFLICT (grp, key) DO UPDATE SET value = excluded.value RETURNING grp, entry.xmax = 0 AS is_new
    )
    SELECT jsonb_object_agg(grp, count) INTO growth FROM (
        SELECT grp, count(*) FROM (TABLE added UNION ALL SELECT grp FROM replaced WHERE is_new) AS new_entries GROUP BY grp
    ) AS by_group;
    UPDATE bullwork.ledger_groups SET size = size + (growth -> name)::bigint
    WHERE name = ANY (ARRAY(SELECT jsonb_object_keys(growth)));
    PERFORM bullwork._apply_write(one, locked) FROM jsonb_array_elements(writes) AS one
    WHERE other_groups ? (one ->> 'group') AND one ?| '{puts,deletes,ttl}';
END $$;

-- Returns, for each write, its group's new size, or NULL if the group was not as the write expected.
CREATE OR REPLACE FUNCTION bullwork.write_ledger(writes jsonb) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    locked text[] := bullwork._lock_groups(writes);
    sizes bigint[] := '{}';
    one jsonb;
BEGIN
    FOR n IN 0 .. jsonb_array_length(writes) - 1 LOOP
        one := writes -> n;
        sizes := sizes || CASE
            WHEN NOT one ? 'expect' OR bullwork._are_as_expected(jsonb_build_array(one))
            THEN bullwork._apply_write(one, locked)
        END;
    END LOOP;
    PERFORM bullwork._drop_empty_groups(locked);
    RETURN sizes;
END $$;

CREATE OR REPLACE FUNCTION bullwork.drop_group(of_group text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bullwork._drop_groups(bullwork._lock_groups(jsonb_build_array(jsonb_build_object('group', of_group))));
END $$;

-- Applies all the writes or none, in a user's transaction, which may stay open for long. A write with `keep_existing`
-- adds new keys to a group that everyone shares, so it must not lock that group.
CREATE OR REPLACE FUNCTION bullwork._write_for_user(writes jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    own jsonb := jsonb_path_query_array(writes, '$[*] ? (!exists (@.keep_existing))');
    made text[];
    locked text[];
    is_as_expected boolean;
BEGIN
    -- If another transaction is making the same group, this waits for it, but does not lock the row that it commits.
    WITH new_groups AS (
        INSERT INTO bullwork.ledger_groups (name)
        SELECT DISTINCT (one ->> 'group') COLLATE "C" FROM jsonb_array_elements(own) AS one
        WHERE one ? 'expect' AND (SELECT true FROM bullwork.ledger_groups WHERE name = one ->> 'group') IS NULL ORDER BY 1
        ON CONFLICT DO NOTHING RETURNING name
    )
    SELECT array_agg(name) INTO made FROM new_groups;
    -- The first check takes no locks, since a group that already exists is one that workers need to write to.
    IF EXISTS (
        SELECT FROM jsonb_array_elements(own) AS one
        WHERE NOT bullwork._are_as_expected(jsonb_build_array(one)) AND NOT bullwork._has_expired(one ->> 'group')
    ) THEN
        PERFORM bullwork._drop_empty_groups(made);
        RETURN false;
    END IF;
    locked := bullwork._lock_groups(own);
    is_as_expected := bullwork._are_as_expected(writes);
    IF is_as_expected THEN
        PERFORM bullwork._apply_write(one, locked) FROM jsonb_array_elements(own) AS one;
        WITH added AS (
            INSERT INTO bullwork.ledger_entries
            SELECT one ->> 'group', put.key, decode(put.value, 'base64')
            FROM jsonb_array_elements(writes) AS one, jsonb_each_text(one -> 'puts') AS put WHERE one ? 'keep_existing'
            ON CONFLICT DO NOTHING RETURNING grp
        )
        INSERT INTO bullwork.ledger_additions (grp) SELECT grp FROM added;
    END IF;
    PERFORM bullwork._drop_empty_groups(locked);
    RETURN is_as_expected;
END $$;
