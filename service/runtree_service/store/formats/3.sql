-- Its one row says what the store holds: this format, and read models of this version.
ALTER TABLE format ADD COLUMN read_models bigint NOT NULL DEFAULT 0;
DELETE FROM format;
CREATE UNIQUE INDEX format_by_read_models ON format (read_models);

-- A lease names both. So a replica of another release gets none, not even one that was frozen during the upgrade.
ALTER TABLE replicas DROP COLUMN format;
ALTER TABLE replicas DROP COLUMN read_models;
ALTER TABLE replicas ADD COLUMN store_format bigint NOT NULL DEFAULT 0
    CONSTRAINT release_has_another_format REFERENCES format;
ALTER TABLE replicas ADD COLUMN read_models bigint NOT NULL DEFAULT 0
    CONSTRAINT release_has_other_read_models REFERENCES format (read_models);
DROP TABLE lease_formats;

ALTER TABLE ready DROP COLUMN protocol;

-- Format 1's read models. Later ones have a version in their names, by which an upgrade finds them.
DROP TABLE IF EXISTS runs;
DROP TABLE IF EXISTS run_labels;
DROP TABLE IF EXISTS schedules;
DELETE FROM tracking WHERE application_name = 'read_models';

-- New code wakes the resting trees that have a parked run.
ALTER TABLE trees ADD COLUMN parked bigint NOT NULL DEFAULT 0;
CREATE INDEX trees_parked ON trees (tenant) WHERE parked > 0;

-- Resting trees are counted by user too.
ALTER TABLE trees ADD COLUMN user_name text COLLATE "C" NOT NULL DEFAULT '';

-- Resting trees have such rows too. The new column counts the runs of a subtree that have not ended.
ALTER TABLE endings RENAME TO run_rows;
ALTER TABLE run_rows ADD COLUMN unended bigint NOT NULL DEFAULT 0;

-- Tenants take turns at the webhook.
ALTER TABLE deliveries ADD COLUMN tenant text COLLATE "C" NOT NULL DEFAULT '';

-- If the clock goes back, a tree that went to rest at a time which is now to come is woken.
ALTER TABLE trees ADD COLUMN rested_at bigint NOT NULL DEFAULT 0;
CREATE INDEX trees_by_rest ON trees (rested_at) WHERE wakes_at > 1;

-- A tree whose root has continued as new is read from the last of these events.
CREATE INDEX events_continued ON events (originator_id, originator_version) WHERE topic = 'run.continued';

-- Files and large values. The id is empty while one is being written, and again once it is to be deleted.
-- The key is random, so that a blob which comes back shares no part with one that is being deleted.
CREATE TABLE blobs (
    key text COLLATE "C" PRIMARY KEY,
    tenant text COLLATE "C" NOT NULL,
    owner text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    size bigint NOT NULL,
    parts bigint NOT NULL,
    is_outside boolean NOT NULL,
    written_at double precision NOT NULL
);
CREATE INDEX blobs_by_id ON blobs (tenant, owner, id);

-- Their bytes, unless the settings name a bucket or a folder.
CREATE TABLE blob_parts (name text COLLATE "C" PRIMARY KEY, data bytea NOT NULL);

-- Why a blob stays: mostly an event that names it. See store/blobs/holds.py.
CREATE TABLE blob_holds (
    stream text COLLATE "C" NOT NULL,
    version bigint NOT NULL,
    key text COLLATE "C" NOT NULL REFERENCES blobs ON DELETE CASCADE,
    since double precision NOT NULL,
    PRIMARY KEY (stream, version, key)
);
CREATE INDEX blob_holds_by_key ON blob_holds (key);

-- Credentials, encrypted. The owner is a user, or empty for the tenant's. See store/secrets.py.
CREATE TABLE secrets (
    tenant text COLLATE "C" NOT NULL,
    owner text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    sealed text NOT NULL,
    updated_at double precision NOT NULL,
    PRIMARY KEY (tenant, owner, name)
);

-- Runs that wait for a place under their agent's limit, or have one. See store/run_queues.py.
-- The holders are the ancestors that have a place and must outlast it. The position is that of the event `queued`.
CREATE TABLE run_queues (
    run_id text COLLATE "C" PRIMARY KEY,
    tree_id text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    holders text COLLATE "C" NOT NULL,
    position bigint NOT NULL,
    stage bigint NOT NULL
);
CREATE INDEX run_queues_in_order ON run_queues (stage, name, key, position);
CREATE INDEX run_queues_by_tree ON run_queues (tree_id);

-- Model calls on their way through a provider's batch API. See store/batch_calls.py.
-- The content is the request, and then the reply in its place.
CREATE TABLE batch_calls (
    id text COLLATE "C" PRIMARY KEY,
    tree_id text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    tenant text COLLATE "C" NOT NULL DEFAULT '',
    owner text COLLATE "C" NOT NULL DEFAULT '',
    route text COLLATE "C" NOT NULL DEFAULT '',
    size bigint NOT NULL DEFAULT 0,
    queued_at double precision NOT NULL DEFAULT 0,
    batch text COLLATE "C" NOT NULL DEFAULT '',
    is_wanted boolean NOT NULL DEFAULT true,
    status bigint NOT NULL DEFAULT 0,
    bill text NOT NULL DEFAULT '',
    content text NOT NULL DEFAULT ''
);
CREATE INDEX batch_calls_by_batch ON batch_calls (status, batch);
CREATE INDEX batch_calls_by_tree ON batch_calls (tree_id);

-- Their batches, each with the replica that looks after it. See store/batches.py.
CREATE TABLE batches (
    id text COLLATE "C" PRIMARY KEY,
    tenant text COLLATE "C" NOT NULL,
    owner text COLLATE "C" NOT NULL,
    route text COLLATE "C" NOT NULL,
    submitted_at double precision NOT NULL DEFAULT 0,
    provider_id text COLLATE "C" NOT NULL DEFAULT '',
    misses bigint NOT NULL DEFAULT 0,
    replica text COLLATE "C" NOT NULL DEFAULT '',
    due_at double precision NOT NULL DEFAULT 0
);
