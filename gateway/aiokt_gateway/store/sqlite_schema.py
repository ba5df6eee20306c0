"""The formats of the three SQLite files, as steps. A step that was released never changes."""

_JOBS = """
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace TEXT NOT NULL, id TEXT NOT NULL, service TEXT NOT NULL, method TEXT NOT NULL,
    settings TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'queued',
    created REAL NOT NULL, due REAL NOT NULL, deadline REAL, started REAL, ended REAL,
    attempts INTEGER NOT NULL DEFAULT 0, key TEXT, holders TEXT, log_bytes INTEGER NOT NULL DEFAULT 0,
    UNIQUE (namespace, id)
);
CREATE INDEX by_service ON jobs (namespace, service);
CREATE INDEX by_turn ON jobs (namespace, service, due) WHERE state = 'queued';
CREATE INDEX by_deadline ON jobs (deadline) WHERE state = 'queued' AND deadline IS NOT NULL;
CREATE INDEX by_end ON jobs (ended);
-- The arguments until the job ends, and then its outcome.
CREATE TABLE payloads (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, data BLOB NOT NULL);
CREATE TABLE output (
    number INTEGER PRIMARY KEY AUTOINCREMENT, job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    stream TEXT NOT NULL, seen INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE INDEX by_job ON output (job);
CREATE TABLE queues (
    namespace TEXT, service TEXT, unfinished INTEGER NOT NULL, PRIMARY KEY (namespace, service)
);
CREATE TRIGGER count_in AFTER INSERT ON jobs BEGIN
    INSERT INTO queues VALUES (new.namespace, new.service, 1)
    ON CONFLICT (namespace, service) DO UPDATE SET unfinished = unfinished + 1;
END;
CREATE TRIGGER count_out AFTER UPDATE OF ended ON jobs BEGIN
    UPDATE queues SET unfinished = unfinished - 1 WHERE namespace = new.namespace AND service = new.service;
END
"""

_JOB_OPTIONS = """
-- `extras` has the settings that format 1 lacks. `excused` counts the attempts that used none of `retries`.
-- A queued job that is `delayed` waits for the time `due`. For any other, `due` only orders the queue.
ALTER TABLE jobs ADD COLUMN extras TEXT;
ALTER TABLE jobs ADD COLUMN fingerprint TEXT;
ALTER TABLE jobs ADD COLUMN excused INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN delayed INTEGER NOT NULL DEFAULT 0;
DROP INDEX by_turn;
CREATE INDEX by_turn ON jobs (namespace, service, priority DESC, due) WHERE state = 'queued' AND delayed = 0;
CREATE INDEX by_due ON jobs (namespace, service, due) WHERE state = 'queued' AND delayed = 1;
-- Those of a job that failed or was cancelled, for a retry.
CREATE TABLE arguments (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, data BLOB NOT NULL);
"""

_SCHEDULES = """
-- `spec` is a ScheduleSpec in JSON. `planned` is when `next_tick` was worked out.
CREATE TABLE schedules (
    namespace TEXT, service TEXT, name TEXT, spec TEXT NOT NULL, next_tick REAL NOT NULL,
    planned REAL NOT NULL, last_job TEXT, skipped INTEGER NOT NULL, PRIMARY KEY (namespace, service, name)
);
"""

# What each namespace's ended jobs take up. A job's row and indexes count as 512 bytes, beside their text.
JOBS_TALLY = """
CREATE TEMP VIEW sizes AS
    SELECT number, namespace, ended,
        512 + 2 * length(id) + length(method) + length(settings) + log_bytes + length(data)
        + coalesce((SELECT length(data) FROM arguments WHERE job = number), 0) AS bytes
    FROM jobs JOIN payloads ON job = number WHERE ended IS NOT NULL;
CREATE TEMP TABLE kept (namespace TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
INSERT INTO kept SELECT namespace, sum(bytes) FROM sizes GROUP BY namespace;
CREATE TEMP TRIGGER tally_in AFTER UPDATE OF ended ON jobs BEGIN
    INSERT INTO kept SELECT namespace, bytes FROM sizes WHERE number = new.number
    ON CONFLICT (namespace) DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TEMP TRIGGER tally_late_output AFTER UPDATE OF log_bytes ON jobs WHEN old.ended IS NOT NULL BEGIN
    UPDATE kept SET bytes = bytes + new.log_bytes - old.log_bytes WHERE namespace = old.namespace;
END;
CREATE TEMP TRIGGER tally_out BEFORE DELETE ON jobs BEGIN
    UPDATE kept SET bytes = bytes - (SELECT bytes FROM sizes WHERE number = old.number)
    WHERE namespace = old.namespace;
END
"""

# `StoredBatch` explains the columns of `batches`. Only a batch's driver reads its `checkpoint`.
_BATCHES = """
CREATE TABLE batches (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, namespace TEXT NOT NULL, name TEXT,
    service TEXT NOT NULL, method TEXT NOT NULL, settings TEXT NOT NULL DEFAULT '{}',
    service_created REAL NOT NULL, created REAL NOT NULL, idle_since REAL,
    total INTEGER NOT NULL DEFAULT 0, sealed INTEGER NOT NULL DEFAULT 0, succeeded INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0, bytes INTEGER NOT NULL DEFAULT 0, stopped TEXT,
    stops INTEGER NOT NULL DEFAULT 0, steps INTEGER NOT NULL DEFAULT 0, retried INTEGER NOT NULL DEFAULT 0,
    commits INTEGER NOT NULL DEFAULT 0, checkpoint BLOB, UNIQUE (namespace, name)
);
CREATE INDEX batches_by_idleness ON batches (idle_since);
CREATE INDEX batches_deleted ON batches (number) WHERE name IS NULL;
-- `data` is msgpack: the arguments of each item from `first` on.
CREATE TABLE batch_inputs (
    batch INTEGER NOT NULL, first INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (batch, first)
);
-- `items` is msgpack: `count` indexes, up to `highest`. `data` has each one's result, or each one's failure.
CREATE TABLE batch_outcomes (
    batch INTEGER NOT NULL, step INTEGER NOT NULL, failed INTEGER NOT NULL, count INTEGER NOT NULL,
    highest INTEGER NOT NULL, items BLOB NOT NULL, data BLOB NOT NULL, PRIMARY KEY (batch, step)
);
CREATE INDEX batch_outcomes_by_item ON batch_outcomes (batch, highest);
CREATE INDEX batch_failures ON batch_outcomes (batch, step) WHERE failed = 1;
"""

_LOGS = """
-- Services that had the same name share a log. `created` tells them apart; here it is the latest one's.
CREATE TABLE logs (
    id INTEGER PRIMARY KEY, namespace TEXT NOT NULL, service TEXT NOT NULL, kind TEXT NOT NULL,
    created REAL NOT NULL, bytes INTEGER NOT NULL DEFAULT 0, UNIQUE (namespace, service, kind)
);
-- `data` is msgpack: [[replica, source, first, last, entries], ...]. `checksum` is its CRC-32.
CREATE TABLE chunks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, log INTEGER NOT NULL, created REAL NOT NULL,
    written REAL NOT NULL, bytes INTEGER NOT NULL, checksum INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE INDEX by_log ON chunks (log);
CREATE INDEX by_age ON chunks (written);
-- Each source's last line, and the chunk that has it.
CREATE TABLE sources (
    log INTEGER, source TEXT, created REAL NOT NULL, replica TEXT NOT NULL, last INTEGER NOT NULL,
    chunk INTEGER NOT NULL, PRIMARY KEY (log, source)
) WITHOUT ROWID
"""

# `counted` is what an object adds to its namespace's usage. `holder` is a hash of the hold's `name`.
_DATA = """
CREATE TABLE data_objects (
    namespace TEXT, id TEXT, state TEXT NOT NULL, size INTEGER NOT NULL, counted INTEGER NOT NULL,
    checked REAL, listing BLOB NOT NULL, PRIMARY KEY (namespace, id)
);
CREATE TABLE data_holds (
    namespace TEXT, id TEXT, kind TEXT, holder TEXT, name TEXT NOT NULL, until REAL NOT NULL,
    PRIMARY KEY (namespace, id, kind, holder)
);
CREATE INDEX data_holds_by_holder ON data_holds (holder, kind, namespace);
CREATE INDEX data_holds_by_end ON data_holds (until);
CREATE TABLE data_copies (
    namespace TEXT, id TEXT, service TEXT NOT NULL, replica TEXT, url TEXT NOT NULL, seen REAL NOT NULL,
    turn INTEGER NOT NULL, PRIMARY KEY (namespace, id, replica),
    FOREIGN KEY (namespace, id) REFERENCES data_objects ON DELETE CASCADE
);
CREATE TABLE data_usage (namespace TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
CREATE TABLE data_keys (
    namespace TEXT, key BLOB NOT NULL, id TEXT, kind TEXT NOT NULL, PRIMARY KEY (namespace, id),
    FOREIGN KEY (namespace, id) REFERENCES data_objects ON DELETE CASCADE
);
CREATE INDEX data_keys_by_key ON data_keys (namespace, key);
CREATE TABLE data_windows (
    namespace TEXT, owner TEXT, name TEXT NOT NULL, address TEXT NOT NULL, keys TEXT NOT NULL,
    came REAL NOT NULL, seen REAL NOT NULL, ids TEXT, PRIMARY KEY (namespace, owner)
)
"""

# A file's version is the number of steps that it has had.
JOB_STEPS = [_JOBS, _BATCHES + _JOB_OPTIONS + _SCHEDULES]
LOG_STEPS = [_LOGS]
DATA_STEPS = [_DATA]
