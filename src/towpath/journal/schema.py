"""The SQL journal's tables. A schema's version is the number of migrations that it has had.

Never edit a migration that has been released: add another. The words in braces are the dialect's.
"""

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE towpath_schema (version INTEGER NOT NULL)",
        "INSERT INTO towpath_schema VALUES (0)",
        """CREATE TABLE towpath_threads (
            key        {serial},
            id         TEXT NOT NULL UNIQUE,
            token      BIGINT NOT NULL,
            owner      TEXT,
            expires_at DOUBLE PRECISION NOT NULL
        )""",
        # The payload comes last, so that a read of the other columns does not load it.
        """CREATE TABLE towpath_entries (
            thread     BIGINT NOT NULL,
            seq        BIGINT NOT NULL,
            size       INTEGER NOT NULL,
            scope      TEXT NOT NULL,
            at         DOUBLE PRECISION NOT NULL,
            link       {bytes} NOT NULL,
            checksum   {bytes} NOT NULL,
            events     {bytes} NOT NULL,
            payload    {bytes} NOT NULL,
            PRIMARY KEY (thread, seq)
        )""",
        """CREATE INDEX towpath_entries_nested ON towpath_entries (thread, scope, seq)
            WHERE scope <> ''""",
        """CREATE TABLE towpath_runs (
            key        {serial},
            id         TEXT NOT NULL UNIQUE,
            thread     TEXT NOT NULL,
            flow       TEXT NOT NULL,
            status     TEXT NOT NULL,
            created_at DOUBLE PRECISION NOT NULL,
            updated_at DOUBLE PRECISION NOT NULL,
            first_seq  BIGINT NOT NULL,
            last_seq   BIGINT NOT NULL
        )""",
        "CREATE INDEX towpath_runs_thread ON towpath_runs (thread, key)",
        "CREATE INDEX towpath_runs_status ON towpath_runs (status, key)",
        """CREATE TABLE towpath_mail (
            key        {serial},
            id         TEXT NOT NULL UNIQUE,
            thread     TEXT NOT NULL,
            message    {bytes} NOT NULL
        )""",
        # The long-term store's. Names are bytes, since a user's may hold what text cannot.
        """CREATE TABLE towpath_items (
            key        {serial},
            namespace  {bytes} NOT NULL,
            name       {bytes} NOT NULL,
            created_at DOUBLE PRECISION NOT NULL,
            updated_at DOUBLE PRECISION NOT NULL,
            ttl        DOUBLE PRECISION,
            expires_at DOUBLE PRECISION,
            value      {bytes} NOT NULL,
            vectors    {bytes} NOT NULL,
            UNIQUE (namespace, name)
        )""",
    ),
    (
        """CREATE TABLE towpath_keys (
            key        TEXT PRIMARY KEY,
            effect     TEXT NOT NULL,
            status     TEXT NOT NULL,
            generation INTEGER NOT NULL,
            arguments  {bytes} NOT NULL,
            result     {bytes},
            run        TEXT NOT NULL,
            users      {bytes} NOT NULL,
            version    BIGINT NOT NULL
        )""",
        "ALTER TABLE towpath_runs ADD COLUMN version TEXT",
        "ALTER TABLE towpath_runs ADD COLUMN wake_at DOUBLE PRECISION",
        "ALTER TABLE towpath_runs ADD COLUMN line TEXT",
        """CREATE INDEX towpath_runs_lines ON towpath_runs (line, key)
            WHERE line IS NOT NULL AND status NOT IN ('cancelled', 'failed', 'succeeded')""",
        "CREATE INDEX towpath_runs_timers ON towpath_runs (wake_at) WHERE wake_at IS NOT NULL",
        """CREATE TABLE towpath_notes (
            kind       TEXT NOT NULL,
            name       TEXT NOT NULL,
            due_at     DOUBLE PRECISION,
            note       {bytes} NOT NULL,
            PRIMARY KEY (kind, name)
        )""",
    ),
    (
        "ALTER TABLE towpath_runs ADD COLUMN may_ask INTEGER NOT NULL DEFAULT 0",
        "UPDATE towpath_runs SET may_ask = 1 WHERE status IN ('waiting', 'queued', 'running')",
        "CREATE INDEX towpath_runs_asking ON towpath_runs (key) WHERE may_ask = 1",
        "CREATE INDEX towpath_runs_flow ON towpath_runs (flow, key)",
        """CREATE TABLE towpath_remarks (
            run        TEXT NOT NULL,
            kind       TEXT NOT NULL,
            number     BIGINT NOT NULL,
            seq        BIGINT NOT NULL,
            at         DOUBLE PRECISION NOT NULL,
            task       TEXT NOT NULL,
            attempt    INTEGER NOT NULL,
            body       {bytes} NOT NULL,
            PRIMARY KEY (run, kind, number)
        )""",
    ),
    (
        """CREATE INDEX towpath_runs_queue ON towpath_runs (status, updated_at, key)
            WHERE status = 'queued'""",
    ),
)
