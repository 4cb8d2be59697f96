-- Appends overlap, so positions can become visible out of order: see HORIZON in postgres.py.
-- Locks, fence and insert are one statement, or a replica that froze between two would keep its locks.
-- Returns NULL if the lease is not live, else the streams that refuse their events.
-- It writes only if there are none. Of two appends that race for a stream, the second waits at the
-- primary key and then violates it. Callers sort the events by stream, so that no two wait for each other.
CREATE OR REPLACE FUNCTION append(
    replica text, streams text[], versions bigint[], topics text[], states bytea[], changes jsonb
) RETURNS text[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan -- Or it plans anew for each batch's arrays.
AS $$
DECLARE
    refused text[];
    locked text; -- An assignment costs less than PERFORM.
BEGIN
    -- A prune takes this alone, so that it deletes nothing which an open append has checked.
    locked := pg_advisory_xact_lock_shared(hashtext('runtree'), hashtext('log'));
    -- A second try waits to see what became of the first.
    locked := pg_advisory_xact_lock(hashtext('runtree replica'), hashtext(replica));
    -- The row lock makes a takeover wait for this commit.
    PERFORM FROM replicas WHERE id = replica AND expires_at > epoch() FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;

    refused := ARRAY(
        SELECT stream FROM unnest(streams, versions) AS batch (stream, version)
        GROUP BY stream
        HAVING max(version) <> min(version) + count(*) - 1 OR min(version) - 1 <> (
            SELECT coalesce(max(originator_version), 0) FROM events WHERE originator_id = stream
        )
        UNION ALL
        SELECT tree FROM jsonb_array_elements_text(changes -> 'owned') AS tree
        WHERE (SELECT owner FROM trees WHERE id = tree) IS DISTINCT FROM replica
        UNION ALL
        -- A fork refers to its original, so it cannot begin once a prune has taken that.
        SELECT stream FROM unnest(streams) AS stream
        WHERE starts_with(stream, 'fork/')
        AND (SELECT max(originator_version) FROM events WHERE originator_id = split_part(stream, '/', 2)) IS NULL
    );
    IF cardinality(refused) > 0 THEN
        RETURN refused;
    END IF;

    -- Tells readers that an append is open above this position, which stays unused. 29300 is "rt".
    locked := pg_advisory_xact_lock((29300::bigint << 48) + nextval('events_notification_id_seq'));
    INSERT INTO events (originator_id, originator_version, topic, state)
    SELECT * FROM unnest(streams, versions, topics, states);
    IF changes -> 'needs' <> '{}' THEN
        INSERT INTO trees (id, owner, needs, tenant)
        SELECT key, replica, value, changes -> 'tenants' ->> key FROM jsonb_each_text(changes -> 'needs')
        ON CONFLICT (id) DO UPDATE SET needs = excluded.needs;
    END IF;
    IF changes -> 'ended' <> '[]' THEN
        DELETE FROM trees WHERE id = ANY (ARRAY(SELECT jsonb_array_elements_text(changes -> 'ended')));
    END IF;
    IF changes -> 'replies' <> '{}' THEN
        UPDATE inbox SET reply = decode(value, 'hex') FROM jsonb_each_text(changes -> 'replies') WHERE id = key;
    END IF;
    RETURN refused;
END $$;

-- One for each topic of hints. Behind a pooler a replica cannot LISTEN, so it watches these move.
CREATE SEQUENCE hint_inbox;
CREATE SEQUENCE hint_limits;
CREATE SEQUENCE hint_log;
CREATE SEQUENCE hint_queues;
CREATE SEQUENCE hint_ready;
CREATE SEQUENCE hint_reply;
CREATE SEQUENCE hint_trees;
CREATE SEQUENCE hint_workers;

-- Most files are compressed already, and trying again would cost more than all else in writing them.
ALTER TABLE blob_parts ALTER COLUMN data SET STORAGE EXTERNAL;

-- For the index of runs' words, which the server has split already. Its cost keeps the planner on that index.
CREATE FUNCTION lexemes(words text) RETURNS tsvector LANGUAGE plpgsql IMMUTABLE STRICT COST 10000
AS $$ BEGIN RETURN array_to_tsvector(string_to_array(btrim(words), ' ')); END $$;
