-- The turns that fair keys take in a queue. ../../contracts/keys.py has the rules.

-- Returns the round of a job that joins the back of its fair key. The function is volatile so that it sees the rows
-- which the calling statement has stored so far.
CREATE OR REPLACE FUNCTION bullwork._next_round(q bigint, of_rank bigint, of_key text) RETURNS float8 LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce(
        (SELECT position + 2 FROM bullwork.active
         WHERE fair_key = of_key AND state = 'pending' AND rank = of_rank ORDER BY position DESC LIMIT 1),
        (SELECT position + 1 FROM bullwork.active
         WHERE queue = q AND state = 'pending' AND rank = of_rank ORDER BY position LIMIT 1),
        1
    );
END $$;

-- Interleaves the jobs that have rounds with those that have none, and moves the first `most` to the front of the queue
-- for a claim to take. If only one kind is pending, the index already has the right order, and it returns NULL.
-- Otherwise it needs the lock on the queue's lines, and returns whether it got that.
CREATE OR REPLACE FUNCTION bullwork._take_turns(q bigint, most integer, floors jsonb, may_wait boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    picked tid[];
    plain bullwork.active[];
    fair bullwork.active[];
    next_plain integer := 1;
    next_fair integer := 1;
    job bullwork.active;
    plain_jobs_round float8;
    chosen text[] := '{}';
    is_plain boolean;
BEGIN
    IF NOT EXISTS (SELECT FROM bullwork.active WHERE queue = q AND state = 'pending' AND rank > bullwork._fair()) THEN
        RETURN NULL;
    END IF;
    picked := bullwork._pick(q, 1, floors);
    IF NOT EXISTS (SELECT FROM bullwork.active WHERE ctid = picked[1] AND rank < bullwork._fair()) THEN
        RETURN NULL;
    ELSIF NOT bullwork._lock_lines(q, may_wait) THEN
        RETURN false;
    END IF;
    picked := bullwork._pick(q, most, floors);
    plain := ARRAY(
        SELECT one FROM bullwork.active AS one WHERE ctid = ANY (picked) AND rank < bullwork._fair() ORDER BY rank, position
    );
    fair := ARRAY(
        SELECT one FROM bullwork.active AS one WHERE queue = q AND state = 'pending' AND rank > bullwork._fair()
        ORDER BY rank, position LIMIT most + 1 FOR UPDATE SKIP LOCKED
    );
    plain_jobs_round := coalesce((SELECT plain_round FROM bullwork.queues WHERE queue = q), 0);
    WHILE next_fair <= cardinality(fair) AND cardinality(chosen) < most LOOP
        job := fair[next_fair];
        -- A job with no round goes first if it is more urgent, or if it is as urgent and has already had its turn.
        is_plain := plain[next_plain].priority < job.priority OR (plain[next_plain].priority = job.priority
            AND coalesce(plain[next_plain].fair_key, plain[next_plain].turn_line) IS NOT NULL);
        -- Otherwise the jobs with no key get one turn whenever the round has risen by two.
        IF NOT is_plain AND plain[next_plain].priority = job.priority
            AND NOT (plain_jobs_round > job.position AND plain_jobs_round <= job.position + 2)
        THEN
            is_plain := true;
            plain_jobs_round := job.position + 2;
        END IF;
        IF is_plain THEN
            job := plain[next_plain];
            next_plain := next_plain + 1;
        ELSE
            next_fair := next_fair + 1;
        END IF;
        chosen := chosen || job.key;
    END LOOP;
    INSERT INTO bullwork.queues (queue, plain_round) VALUES (q, CASE WHEN next_fair > cardinality(fair) THEN 0 ELSE plain_jobs_round END)
    ON CONFLICT (queue) DO UPDATE SET plain_round = excluded.plain_round;
    PERFORM bullwork._make_pending(chosen, true);
    RETURN true;
END $$;
