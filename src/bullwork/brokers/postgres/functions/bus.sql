-- Broadcasts are kept in a table for 30 s, and subscribers read the new rows. A notification only says which channel to
-- read, since it can hold no more than 8,000 bytes and does not pass through a pooler.

-- Records that someone listens on the channels for the next 30 s. Returns the time.
CREATE OR REPLACE FUNCTION bullwork.listen(channels jsonb) RETURNS float8 LANGUAGE plpgsql AS $$
DECLARE
    now float8 := bullwork._now();
BEGIN
    INSERT INTO bullwork.listeners SELECT one, now + 30 FROM jsonb_array_elements_text(channels) AS one
    ORDER BY one COLLATE "C" ON CONFLICT (channel) DO UPDATE SET until = excluded.until;
    RETURN now;
END $$;

CREATE OR REPLACE FUNCTION bullwork._forget_broadcasts() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    now float8 := bullwork._now();
BEGIN
    DELETE FROM bullwork.listeners
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM bullwork.listeners WHERE until < now FOR UPDATE SKIP LOCKED));
    DELETE FROM bullwork.broadcasts
    WHERE ctid = ANY (ARRAY(SELECT ctid FROM bullwork.broadcasts WHERE sent_at < now - 30 FOR UPDATE SKIP LOCKED));
END $$;

CREATE OR REPLACE FUNCTION bullwork.has_listeners(wanted text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT until FROM bullwork.listeners WHERE channel = wanted) > bullwork._now(), false);
END $$;

-- `news` is the name under which the subscribers of the channels' namespace LISTEN.
CREATE OR REPLACE FUNCTION bullwork.publish(channels jsonb, content bytea, news text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    one text;
BEGIN
    FOR one IN SELECT name FROM jsonb_array_elements_text(channels) AS name ORDER BY name COLLATE "C" LOOP
        -- The lock makes a channel's broadcasts commit in the order of their times, so that no reader skips one.
        PERFORM FROM bullwork.listeners WHERE channel = one AND until > bullwork._now() FOR UPDATE;
        CONTINUE WHEN NOT FOUND;
        INSERT INTO bullwork.broadcasts SELECT one, greatest(bullwork._now(), max(sent_at) + 0.000001), content
        FROM bullwork.broadcasts WHERE channel = one;
        PERFORM pg_notify(news, one);
    END LOOP;
END $$;

-- Returns the broadcasts that are newer than the time which `after` has for their channel.
CREATE OR REPLACE FUNCTION bullwork.receive(after jsonb) RETURNS TABLE (on_channel text, at float8, content bytea)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT later.* FROM jsonb_each(after) AS seen, LATERAL (
        SELECT channel, sent_at, payload FROM bullwork.broadcasts
        WHERE channel = seen.key AND sent_at > seen.value::float8 ORDER BY sent_at LIMIT 1000
    ) AS later;
END $$;
