-- Times are seconds since the epoch. A queue is known by a hash of its namespace and name (see ../names.py), so an
-- enqueue needs no row that others share. A job's key is that hash in hex, a colon, and its id.
--
-- Rows are found either by their key alone or through an index that does not hold the key. No query can use both,
-- so wrong statistics cannot make the planner choose the wrong one. Every table that rows are deleted from has a
-- primary key, which logical replication requires.

-- ../schema.py says what the two numbers mean.
CREATE TABLE bullwork.schema_version (version integer PRIMARY KEY, revision integer NOT NULL DEFAULT 0);
INSERT INTO bullwork.schema_version (version) VALUES (0);

CREATE TYPE bullwork.state AS ENUM ('pending', 'scheduled', 'started', 'retry', 'success', 'failure', 'revoked');
CREATE SEQUENCE bullwork.positions;

-- A name may be listed twice. If names were unique, the open transaction that first used one would block all others.
CREATE TABLE bullwork.queue_names (
    namespace text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    serial bigint NOT NULL DEFAULT nextval('bullwork.positions'),
    PRIMARY KEY (namespace, name, serial)
);

-- A queue has a row here only if it has been paused, or has had numbered jobs or jobs with a fair key.
CREATE TABLE bullwork.queues (
    queue bigint PRIMARY KEY,
    is_paused boolean NOT NULL DEFAULT false,
    last_number bigint NOT NULL DEFAULT 0,
    -- The round in which its jobs with no fair key have their next turn.
    plain_round float8 NOT NULL DEFAULT 0
);

-- What never changes about a job. Each has one more row, in either `active` or `ended`.
CREATE TABLE bullwork.jobs (
    key text COLLATE "C" PRIMARY KEY,
    enqueued_at float8 NOT NULL,
    task text NOT NULL,
    -- The options that the functions act on, as `_Traits` in ../enqueuing.py lists them. It is NULL for a plain job.
    traits jsonb,
    options bytea NOT NULL,
    data bytea NOT NULL
);

-- One index orders every state, because `rank` and `position` mean what that state needs:
--   state              rank                    position
--   pending, started   priority                from `positions`; negated at the front
--   the same, if fair  2^32 + priority         its round
--   scheduled, blocked 2^60                    place behind the others of its order key
--   scheduled, retry   0                       when it is due
--   scheduled, held    the key of its line     place in that line, plus 2^40 if it has a fair key
--   a dead letter      1                       when it finished
--   other final states minus the milliseconds  when it finished
--                      for which it is kept
CREATE TABLE bullwork.active (
    queue bigint NOT NULL,
    rank bigint NOT NULL,
    position float8 NOT NULL,
    -- It rises in the order of enqueuing, and breaks ties.
    serial bigint NOT NULL,
    priority bigint NOT NULL,
    eta float8,
    started_at float8,
    -- Set exactly while the job is started.
    lease_until float8,
    -- When recovery first saw the lease expired.
    suspected_at float8,
    -- The expiry of a held job.
    held_until float8,
    -- Its place in the line that let it out, until that delivery ends.
    turn_place bigint,
    state bullwork.state NOT NULL,
    -- The bytes of its data.
    size integer NOT NULL,
    retries integer NOT NULL DEFAULT 0,
    redeliveries integer NOT NULL DEFAULT 0,
    requeues integer NOT NULL DEFAULT 0,
    is_revoked boolean NOT NULL DEFAULT false,
    key text COLLATE "C" PRIMARY KEY WITH (fillfactor = 45),
    -- The token of the latest delivery. It is kept after the outcome, so that a repeated settle is recognized.
    token text COLLATE "C" NOT NULL DEFAULT '',
    turn_line text COLLATE "C",
    history bytea,
    -- What a durable job waits for. It is '' once it has waited, and NULL before.
    wait text,
    progress bytea,
    -- Both start with the queue's hash.
    fair_key text COLLATE "C",
    order_key text COLLATE "C"
-- Vacuum must not truncate this table, since that takes a lock which would stall every call. It must always clean the
-- indexes, since dead entries slow claims down. Pages are left half empty because a claim writes a second version of
-- each row and of its primary key's entry, which costs less if they fit on the same page.
) WITH (fillfactor = 45, vacuum_truncate = false, vacuum_index_cleanup = on, autovacuum_vacuum_scale_factor = 0.05,
        autovacuum_vacuum_cost_delay = 0);
CREATE INDEX active_in_order ON bullwork.active (queue, state, rank, position, serial);
CREATE INDEX active_by_expiry ON bullwork.active (queue, held_until) WHERE held_until IS NOT NULL;
CREATE INDEX active_by_fair_key ON bullwork.active (fair_key, rank, position)
WHERE fair_key IS NOT NULL AND (state = 'pending' OR position > 1099511627776);
CREATE INDEX active_by_order_key ON bullwork.active (order_key, rank, position) WHERE order_key IS NOT NULL;

-- The order keys that have gained or lost a job since a claim last looked. See ../functions/order_keys.sql.
CREATE TABLE bullwork.order_changes (
    queue bigint NOT NULL,
    serial bigint NOT NULL DEFAULT nextval('bullwork.positions'),
    order_key text COLLATE "C" NOT NULL,
    PRIMARY KEY (queue, serial)
) WITH (vacuum_truncate = false, autovacuum_vacuum_cost_delay = 0);

-- The `key_rule`s that jobs were enqueued with. A rule may be listed twice, for the same reason as a queue's name.
CREATE TABLE bullwork.key_rules (
    queue bigint NOT NULL,
    rule text COLLATE "C" NOT NULL,
    serial bigint NOT NULL DEFAULT nextval('bullwork.positions'),
    PRIMARY KEY (queue, rule, serial)
);

CREATE TABLE bullwork.ended (
    queue bigint NOT NULL,
    rank bigint NOT NULL,
    position float8 NOT NULL,
    serial bigint NOT NULL,
    eta float8,
    started_at float8,
    state bullwork.state NOT NULL,
    retries integer NOT NULL,
    redeliveries integer NOT NULL,
    requeues integer NOT NULL,
    key text COLLATE "C" PRIMARY KEY,
    token text COLLATE "C" NOT NULL,
    history bytea,
    progress bytea,
    ending bytea,
    value bytea,
    -- It is '' if the job has waited, which a replay needs to know.
    wait text
);
CREATE INDEX ended_in_order ON bullwork.ended (queue, state, rank, position, serial);

-- A queue's rows add up to the number of its jobs in the state `success`, since counting a day's worth takes too long.
-- Settles only add rows, so they never wait for each other. A sweep merges the rows.
CREATE TABLE bullwork.successes (
    queue bigint NOT NULL,
    serial bigint NOT NULL DEFAULT nextval('bullwork.positions'),
    count bigint NOT NULL,
    PRIMARY KEY (queue, serial)
);

CREATE TABLE bullwork.logs (
    key text COLLATE "C" NOT NULL,
    serial bigint NOT NULL DEFAULT nextval('bullwork.positions'),
    line text NOT NULL,
    PRIMARY KEY (key, serial)
);

CREATE TABLE bullwork.histories (
    key text COLLATE "C" NOT NULL,
    -- From 1, without gaps.
    place integer NOT NULL,
    entry_key text COLLATE "C" NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (key, place),
    UNIQUE (key, entry_key)
);

CREATE TABLE bullwork.follow_ups (
    key text COLLATE "C" PRIMARY KEY,
    queue bigint NOT NULL,
    since float8 NOT NULL,
    state bullwork.state NOT NULL
);
CREATE INDEX follow_ups_in_order ON bullwork.follow_ups (queue, since);

CREATE TABLE bullwork.dedupe (
    -- The queue's hash, and then the dedupe key.
    name text COLLATE "C" PRIMARY KEY,
    -- The key of the job that has it.
    holder text COLLATE "C" NOT NULL,
    -- NULL while the job is unfinished.
    free_at float8
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX dedupe_by_end ON bullwork.dedupe (free_at) WHERE free_at IS NOT NULL;

CREATE TABLE bullwork.lines (
    -- The queue's hash, and then the JSON of [group, key].
    name text COLLATE "C" PRIMARY KEY,
    key bigint NOT NULL UNIQUE DEFAULT nextval('bullwork.positions'),
    queue bigint NOT NULL,
    -- What the names of all its group's lines start with.
    grp text COLLATE "C" NOT NULL,
    deadline float8 NOT NULL,
    -- When a claim must next look at it: its deadline, or the moment since which it has had both credit and jobs.
    due_at float8 NOT NULL,
    credit bigint NOT NULL DEFAULT 0,
    -- None of its jobs is ahead of this place, so the dead index entries there need not be read.
    first_place bigint NOT NULL DEFAULT 0,
    last_place bigint NOT NULL DEFAULT 0,
    -- The seconds between its jobs' expected starts; 0 if they have none.
    spacing float8 NOT NULL DEFAULT 0,
    -- Whether it has rows in `line_keys`.
    has_keys boolean NOT NULL DEFAULT false
) WITH (vacuum_truncate = false);
CREATE INDEX lines_in_order ON bullwork.lines (queue, due_at);

-- The fair keys that take turns in a line. See ../functions/line_keys.sql.
CREATE TABLE bullwork.line_keys (
    line_key bigint NOT NULL,
    turn bigint NOT NULL,
    -- The line's key, a space, and the fair key.
    name text COLLATE "C" PRIMARY KEY
) WITH (vacuum_truncate = false, autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_delay = 0);
CREATE INDEX line_keys_in_order ON bullwork.line_keys (line_key, turn);

-- The rule that each group's jobs were held under, or '' if they were held under several. A row is deleted with the
-- last line of its group.
CREATE TABLE bullwork.line_rules (grp text COLLATE "C" PRIMARY KEY, rule text NOT NULL);

-- The names of groups, limits and channels start with a hash of their namespace.
CREATE TABLE bullwork.ledger_groups (
    name text COLLATE "C" PRIMARY KEY,
    size bigint NOT NULL DEFAULT 0,
    expires_at float8
) WITH (vacuum_truncate = false, autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX ledger_groups_by_expiry ON bullwork.ledger_groups (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE bullwork.ledger_entries (
    grp text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (grp, key)
);

-- One row for each entry that a user's transaction added without locking its group. The next write counts it.
CREATE TABLE bullwork.ledger_additions (
    grp text COLLATE "C" NOT NULL,
    serial bigint NOT NULL DEFAULT nextval('bullwork.positions'),
    PRIMARY KEY (grp, serial)
);

CREATE TABLE bullwork.limits (
    name text COLLATE "C" PRIMARY KEY,
    expires_at float8 NOT NULL DEFAULT 0,
    -- Its permits, starts and waiting lines, as the JSON of ../../permit_rule.py.
    state bytea
) WITH (vacuum_truncate = false);
CREATE INDEX limits_by_expiry ON bullwork.limits (expires_at);

-- Broadcasts may be lost, so these two tables are unlogged. They cost no write to the WAL, and a crash empties them.
CREATE UNLOGGED TABLE bullwork.broadcasts (
    channel text COLLATE "C" NOT NULL,
    sent_at float8 NOT NULL,
    payload bytea NOT NULL,
    PRIMARY KEY (channel, sent_at)
);
CREATE UNLOGGED TABLE bullwork.listeners (channel text COLLATE "C" PRIMARY KEY, until float8 NOT NULL);
