-- Store format 2. Columns exist for lookups; each `body` holds the whole record as JSON.
-- A new record needs no new format: a field with a default fits in a `body`, a step of any
-- session's program (also a root's) in `entries`, and any small keyed record in `documents`.

CREATE TABLE sessions (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    root_id TEXT NOT NULL,
    parent_id TEXT,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    revision INTEGER NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX sessions_by_parent ON sessions (parent_id, state);
CREATE INDEX sessions_by_root ON sessions (root_id, revision);
CREATE INDEX sessions_by_name ON sessions (name, parent_id);
CREATE INDEX sessions_unfinished ON sessions (position)
    WHERE parent_id IS NOT NULL AND state NOT IN ('completed', 'failed', 'cancelled');

CREATE TABLE specs (
    session_id TEXT PRIMARY KEY,
    reuse_key TEXT NOT NULL,
    artifact_ids TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX specs_by_reuse_key ON specs (reuse_key);

CREATE TABLE outcomes (session_id TEXT PRIMARY KEY, body TEXT NOT NULL);

-- Children of other parents that `reuse` returned.
CREATE TABLE adoptions (
    parent_id TEXT NOT NULL,
    child_id TEXT NOT NULL,
    PRIMARY KEY (parent_id, child_id)
) WITHOUT ROWID;

CREATE TABLE batches (id TEXT PRIMARY KEY, parent_id TEXT NOT NULL, key TEXT, body TEXT NOT NULL);
CREATE INDEX batches_by_key ON batches (parent_id, key);

CREATE TABLE entries (
    session_id TEXT NOT NULL,
    number INTEGER NOT NULL,
    kind TEXT NOT NULL,
    body TEXT NOT NULL,
    native TEXT,
    PRIMARY KEY (session_id, number)
);
CREATE INDEX entries_by_kind ON entries (session_id, kind, number);

-- Reserved for the items of sweeps. `documents` cannot look up a fingerprint across runs.
CREATE TABLE sweep_items (
    session_id TEXT NOT NULL,
    item_index INTEGER NOT NULL,
    status TEXT NOT NULL,
    fingerprint TEXT,
    body TEXT NOT NULL,
    PRIMARY KEY (session_id, item_index)
) WITHOUT ROWID;
CREATE INDEX sweep_items_by_fingerprint ON sweep_items (fingerprint) WHERE fingerprint IS NOT NULL;

CREATE TABLE clock (revision INTEGER NOT NULL);
INSERT INTO clock VALUES (0);

CREATE TABLE events (id INTEGER PRIMARY KEY, root_id TEXT NOT NULL, body TEXT NOT NULL);
CREATE INDEX events_by_root ON events (root_id);

CREATE TABLE artifacts (
    id TEXT PRIMARY KEY,
    session_id TEXT NOT NULL,
    series TEXT NOT NULL, -- FILENAME//OWNER, shared by versions. Its index also finds a name.
    location TEXT NOT NULL,
    stat_signature TEXT,
    body TEXT NOT NULL
);
CREATE INDEX artifacts_by_session ON artifacts (session_id);
CREATE INDEX artifacts_by_series ON artifacts (series);
CREATE INDEX artifacts_by_location ON artifacts (location);

CREATE TABLE items (
    id TEXT PRIMARY KEY,
    root_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    status TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX items_by_session ON items (session_id);
CREATE INDEX items_by_status ON items (status, root_id);

CREATE TABLE messages (id INTEGER PRIMARY KEY, session_id TEXT NOT NULL, body TEXT NOT NULL);
CREATE INDEX messages_by_recipient ON messages (session_id);

-- Small records of any kind. Those of the whole project have an empty root_id.
CREATE TABLE documents (
    root_id TEXT NOT NULL,
    kind TEXT NOT NULL,
    key TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (root_id, kind, key)
)
