package timers

import (
	"cmp"
	"context"
	_ "embed" // the schema
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/pg"
	"waybill/internal/publish"
	"waybill/internal/trust"
)

//go:embed schema.sql
var schemaSQL string

//go:embed message_ids.sql
var messageIDsSQL string

//go:embed objects.sql
var objectsSQL string

//go:embed standby.sql
var standbySQL string

//go:embed send.sql
var sendFunctionsSQL string

//go:embed monitor.sql
var monitorSQL string

//go:embed roster.sql
var rosterSQL string

// jobStep removes what package job does for every kind of job.
const jobStep = "DROP TABLE waybill.topic_request; DROP FUNCTION waybill.hold_topic; ALTER TABLE waybill.topic_state DROP owner"

var steps = []string{schemaSQL, messageIDsSQL, seatStep, jobStep, objectsSQL, standbySQL, sendFunctionsSQL, monitorSQL, rosterSQL}

var component = pg.Component{Name: "timers", Steps: steps, Drop: `
DROP VIEW IF EXISTS waybill.topic_pending, waybill.message_number_lock;
DROP FUNCTION waybill.send, waybill.cancel, waybill.usable_topic, waybill.next_message_id;
DROP FUNCTION IF EXISTS waybill.hold_topic, waybill.earlier_send, waybill.monitor_topic;
DROP TABLE IF EXISTS waybill.topic_object, waybill.topic_inbox, waybill.topic_shard;
DROP TABLE IF EXISTS waybill.topic_request, waybill.topic_account, waybill.topic_subscription, waybill.topic_ledger,
  waybill.topic_state, waybill.topic_pulse, waybill.topic_cancel, waybill.outbox, waybill.topic;
DROP SEQUENCE waybill.message_number`}

const (
	// leaves is how many tables an outbox rotates through. schema.sql relies on it.
	leaves = 4

	// slotPatience bounds set-up's wait for the open transactions that hold up a new slot.
	slotPatience = 10 * time.Second
)

// outbox is a topic as one shard knows it.
type outbox struct {
	number   int
	id       string
	shard    int
	database uint32
	open     bool        // send accepts the topic
	seat     *trust.Seat // nil if none is stored
	store    *place      // likewise

	migrated   bool   // the tables are of this program's version
	standbyFor string // the link that keeps it; "" on the side that writes
	generation int64  // counts its handovers
}

func (o outbox) leaf(turn int) string { return fmt.Sprintf("waybill.outbox_%d_%d", o.number, turn) }
func (o outbox) turn() string         { return fmt.Sprintf("waybill.topic_turn_%d", o.number) }
func (o outbox) publication() string  { return fmt.Sprintf("waybill_topic_%d", o.number) }

func (o outbox) leaves() []string {
	names := make([]string, leaves)
	for turn := range names {
		names[turn] = o.leaf(turn)
	}
	return names
}

// slot is unique in the cluster, even among copies of the database.
func (o outbox) slot() string { return fmt.Sprintf("waybill_topic_%s_%d", o.id[:8], o.database) }

// rows is a FROM clause for all of the topic's leaves.
func (o outbox) rows() string {
	return fmt.Sprintf("waybill.outbox WHERE leaf BETWEEN %d AND %d", leaves*o.number, leaves*o.number+leaves-1)
}

// ErrNotSetUp reports that a database does not have a topic.
var ErrNotSetUp = errors.New("it is not set up")

func findOutbox(ctx context.Context, q pg.Querier, name string) (o outbox, err error) {
	err = pg.IfInstalled(ctx, q, component, func() error {
		// As JSON, the row can be read before it is migrated.
		return q.QueryRow(ctx, `SELECT number, id::text, shard, senders IS NOT NULL,
			(SELECT oid FROM pg_database WHERE datname = current_database()), nullif(j -> 'seat', 'null'), nullif(j -> 'store', 'null'),
			j ? 'generation', coalesce(j ->> 'standby_for', ''), coalesce((j ->> 'generation')::int8, 0)
			FROM waybill.topic t, to_jsonb(t) j WHERE name = $1`, name).
			Scan(&o.number, &o.id, &o.shard, &o.open, &o.database, &o.seat, &o.store, &o.migrated, &o.standbyFor, &o.generation)
	})
	if errors.Is(err, pgx.ErrNoRows) || err == nil && o.id == "" {
		return o, ErrNotSetUp
	}
	return o, err
}

// Setup installs a topic on every shard of its site, or brings its senders and
// limits up to date. From then on waybill.send accepts the topic, node or no node.
func Setup(ctx context.Context, spec Spec) error {
	if err := spec.Validate(); err != nil {
		return err
	}
	spec = spec.withDefaults().AtWriter(ctx)
	if err := errors.Join(spec.obstacles(ctx)...); err != nil {
		return err
	}
	var home *outbox
	for _, shard := range spec.Site.Shards {
		err := shard.With(ctx, func(conn *pgx.Conn) error {
			o, err := install(ctx, conn, spec, shard, home)
			if home == nil {
				home = &o
			}
			return err
		})
		if err != nil {
			return fmt.Errorf("set up topic %s on %s: %w", spec.Name, shard.Name, err)
		}
	}
	return moveStore(ctx, spec, *home)
}

// moveStore puts a topic in the store that the spec names, or leaves that to the restart of the node that has it.
func moveStore(ctx context.Context, spec Spec, home outbox) error {
	if spec.Store == "" || spec.Store == home.place(spec).Location {
		return nil
	}
	var owned bool
	err := spec.Site.Home().With(ctx, func(conn *pgx.Conn) (err error) {
		owned, err = home.job(spec.Name).Owned(ctx, conn)
		return err
	})
	if err != nil {
		return err
	}
	if owned {
		slog.Warn("a node is running the topic; restart it with this file to move the topic to its new store", "topic", spec.Name)
		return nil
	}
	_, err = ask(ctx, spec, actionMove, question{Store: spec.Store})
	return err
}

func checkServer(ctx context.Context, conn *pgx.Conn, shard pg.Endpoint) error {
	var logical, unbounded bool
	err := conn.QueryRow(ctx, "SELECT current_setting('wal_level') = 'logical', current_setting('max_slot_wal_keep_size') = '-1'").Scan(&logical, &unbounded)
	switch {
	case err != nil:
		return err
	case !logical:
		return &pg.UserError{What: "wal_level is not logical", Next: "run ALTER SYSTEM SET wal_level = logical, and restart the server"}
	case unbounded:
		slog.Warn("while no node runs, a topic's slot keeps WAL without limit; set max_slot_wal_keep_size, which loses no message", "shard", shard.Name)
	}
	return nil
}

// spareSubscribers refuses a shard on which a new topic's tables would stop somebody else's replication.
func spareSubscribers(ctx context.Context, q pg.Querier, spec Spec) error {
	if _, err := findOutbox(ctx, q, spec.Name); !errors.Is(err, ErrNotSetUp) {
		return err
	}
	return pg.RefuseWidePublications(ctx, q, spec.Site.Ignore)
}

// install sets up one shard. home is nil if that shard is the home.
func install(ctx context.Context, conn *pgx.Conn, spec Spec, shard pg.Endpoint, home *outbox) (o outbox, err error) {
	senders, unknown, err := findSenders(ctx, conn, spec.Senders)
	if err != nil {
		return o, err
	}
	if len(unknown) > 0 { // a dropped role must not hold up what it sent
		slog.Warn("some of a topic's senders are not roles; take them out, or create them and run "+spec.command("setup"),
			"topic", spec.Name, "senders", unknown)
	}
	if err := spareSubscribers(ctx, conn, spec); err != nil {
		return o, err
	}
	if err := pg.Migrate(ctx, conn, component); err != nil {
		return o, err
	}
	err = withSetupLock(ctx, conn, func(tx pgx.Tx) error {
		if o, err = findOutbox(ctx, tx, spec.Name); errors.Is(err, ErrNotSetUp) {
			o, err = createOutbox(ctx, tx, spec, shard, home)
		}
		if err != nil {
			return err
		}
		if err := o.requireWriter(ctx, tx); err != nil {
			return err
		}
		if home == nil {
			err = o.requireHome()
		} else {
			err = o.requireMember(spec, shard, *home)
		}
		if err != nil {
			return err
		}
		return o.publish(ctx, tx)
	})
	if err == nil && home != nil { // before it has a slot, or takes a message
		err = spec.Site.Home().Briefly(ctx, func(conn *pgx.Conn) error { return home.enlist(ctx, conn, o.shard, shard.Name) })
	}
	if err == nil && !o.open {
		err = o.createFirstSlot(ctx, conn)
	}
	if err != nil {
		return o, err
	}
	return o, withSetupLock(ctx, conn, func(tx pgx.Tx) error { return o.admit(ctx, tx, spec, senders) })
}

func withSetupLock(ctx context.Context, conn *pgx.Conn, work func(pgx.Tx) error) error {
	return pg.WithShortLocks(ctx, conn, "change a topic", func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "SELECT pg_advisory_xact_lock($1, 0)", pg.LockTopic); err != nil {
			return err
		}
		return work(tx)
	})
}

// findSenders returns the roles' names as SQL, with Waybill's own first, and the names that are no roles.
func findSenders(ctx context.Context, q pg.Querier, names []string) (senders, unknown []string, err error) {
	err = q.QueryRow(ctx, `SELECT array_prepend(quote_ident(current_user), array_agg(quote_ident(name) ORDER BY n) FILTER (WHERE r.oid IS NOT NULL)),
			array_agg(name ORDER BY n) FILTER (WHERE r.oid IS NULL)
		FROM unnest($1::text[]) WITH ORDINALITY s(name, n) LEFT JOIN pg_roles r ON rolname = name`, names).Scan(&senders, &unknown)
	return senders, unknown, err
}

func (o outbox) requireHome() error {
	if o.shard == 0 {
		return nil
	}
	return &pg.UserError{What: "this shard was not the site's first when the topic was set up", Next: "put the shards back in their order"}
}

// requireMember refuses a shard whose topic is not the home's. The home may have none.
func (o outbox) requireMember(spec Spec, shard pg.Endpoint, home outbox) error {
	if o.shard != 0 && o.id == home.id {
		return nil
	}
	return &pg.UserError{
		What: "this shard has a topic of that name that belongs to another site",
		Next: "correct the file; or, to discard that topic's messages there, run " + spec.command("drop", "--shard", shard.Name, "--lost"),
	}
}

func createOutbox(ctx context.Context, tx pgx.Tx, spec Spec, shard pg.Endpoint, home *outbox) (o outbox, err error) {
	if err := tx.QueryRow(ctx, "SELECT gen_random_uuid()::text").Scan(&o.id); err != nil {
		return o, err
	}
	var lineage string
	if home != nil {
		o.id, lineage = home.id, home.lineage()
		err := spec.Site.Home().With(ctx, func(conn *pgx.Conn) error {
			return conn.QueryRow(ctx, "UPDATE waybill.topic_state SET last_shard = last_shard + 1 WHERE topic = $1 RETURNING last_shard", home.number).Scan(&o.shard)
		})
		if err != nil {
			return o, fmt.Errorf("number the shard: %w", err)
		}
	}
	if err := o.create(ctx, tx, spec.Name); err != nil {
		return o, err
	}
	first := place{Location: cmp.Or(spec.Store, InDatabase), Prefix: o.prefix(spec.Name, "")}
	if _, err := tx.Exec(ctx, "UPDATE waybill.topic SET store = $2 WHERE number = $1", o.number, first); err != nil {
		return o, err
	}
	now, err := pg.FindSeat(ctx, tx, shard)
	if err != nil {
		return o, err
	}
	if err := o.sit(ctx, tx, now, lineage); err != nil {
		return o, err
	}
	return findOutbox(ctx, tx, spec.Name)
}

// create numbers the topic in this database, and makes its tables.
func (o *outbox) create(ctx context.Context, tx pgx.Tx, name string) error {
	if err := tx.QueryRow(ctx, "SELECT coalesce(max(number), 0) + 1 FROM waybill.topic").Scan(&o.number); err != nil {
		return err
	}
	if _, err := tx.Exec(ctx, o.createSQL(name)); err != nil {
		return err
	}
	if err := publish.JoinLinks(ctx, tx, append(o.leaves(), "waybill.topic_cancel")); err != nil {
		return err
	}
	return pg.SetRights(ctx, tx)
}

func (o outbox) createSQL(name string) string {
	var sql strings.Builder
	for turn := range leaves {
		// Attaching takes no lock that a sender needs. Autovacuum would only get in TRUNCATE's way.
		fmt.Fprintf(&sql, `CREATE TABLE %[1]s (LIKE waybill.outbox) WITH (autovacuum_enabled = off, toast.autovacuum_enabled = off);
			ALTER TABLE %[1]s REPLICA IDENTITY FULL;
			ALTER TABLE waybill.outbox ATTACH PARTITION %[1]s FOR VALUES IN (%[2]d);`, o.leaf(turn), leaves*o.number+turn)
	}
	fmt.Fprintf(&sql, `CREATE SEQUENCE %[1]s MINVALUE 0 MAXVALUE %[2]d;
		INSERT INTO waybill.topic VALUES (%[3]d, %[4]s, %[5]s, %[6]d, '%[1]s');
		INSERT INTO waybill.topic_pulse VALUES (%[3]d);`, o.turn(), leaves-1, o.number, pg.Literal(name), pg.Literal(o.id), o.shard)
	if o.shard == 0 {
		fmt.Fprintf(&sql, "INSERT INTO waybill.topic_state VALUES (%d)", o.number)
	}
	return sql.String()
}

// published reports whether the publication is there, with all of its tables.
func (o outbox) published(ctx context.Context, q pg.Querier) (whole bool, err error) {
	err = q.QueryRow(ctx, `SELECT count(*) = $2 FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
		WHERE p.pubname = $1 AND p.pubinsert AND p.pubupdate`, o.publication(), leaves+1).Scan(&whole)
	return whole, err
}

func (o outbox) publish(ctx context.Context, tx pgx.Tx) error {
	if whole, err := o.published(ctx, tx); whole || err != nil {
		return err
	}
	tables := strings.Join(append(o.leaves(), "waybill.topic_pulse"), ", ")
	_, err := tx.Exec(ctx, fmt.Sprintf(`DROP PUBLICATION IF EXISTS %[1]s;
		CREATE PUBLICATION %[1]s FOR TABLE %[2]s WITH (publish = 'insert, update')`, o.publication(), tables))
	return err
}

// createFirstSlot comes before the first send, so that even that is taken in
// commit order. If it must wait too long, a node makes the slot later.
func (o outbox) createFirstSlot(ctx context.Context, conn *pgx.Conn) error {
	patient, cancel := context.WithTimeout(ctx, slotPatience)
	defer cancel()
	err := capture.CreateSlot(patient, conn, o.slot())
	switch code := pg.Code(err); {
	case err == nil || code == pg.DuplicateObject:
		return nil
	case ctx.Err() == nil && patient.Err() != nil:
		slog.Warn("an open transaction holds up the topic's slot; until a node has made it, messages are taken in the order of their sending")
		return nil
	case code == pg.InsufficientPrivilege:
		return &pg.UserError{What: "cannot make a slot", Next: "run ALTER ROLE " + pg.Ident(conn.Config().User) + " REPLICATION", Err: err}
	case code == "53400":
		return &pg.UserError{What: "cannot make a slot", Next: "raise max_replication_slots, or drop a slot that is not in use", Err: err}
	}
	return err
}

// admit opens the topic to exactly these senders.
func (o outbox) admit(ctx context.Context, tx pgx.Tx, spec Spec, senders []string) error {
	_, err := tx.Exec(ctx, `UPDATE waybill.topic SET senders = $2::text[]::regrole[], max_payload = $3
		WHERE number = $1 AND (senders IS DISTINCT FROM $2::text[]::regrole[] OR max_payload <> $3)`, o.number, senders, spec.MaxPayload)
	if err != nil {
		return err
	}
	// A restore without privileges keeps the row, and loses the grants.
	var shutOut string
	err = tx.QueryRow(ctx, `SELECT coalesce(string_agg(sender::text, ', '), '') FROM unnest($1::text[]::regrole[]) sender
		WHERE sender NOT IN (SELECT grantee FROM pg_namespace, aclexplode(nspacl) WHERE nspname = 'waybill' AND privilege_type = 'USAGE')`,
		senders[1:]).Scan(&shutOut)
	if err == nil && shutOut != "" {
		_, err = tx.Exec(ctx, "GRANT USAGE ON SCHEMA waybill TO "+shutOut)
	}
	return err
}
