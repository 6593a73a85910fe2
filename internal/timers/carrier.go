package timers

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/job"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// Carrier keeps on a link's target a standby of each of its source's topics, and wakes it at a handover.
//
// A standby has two parts. The link's lanes put each send and cancel in an inbox, in the transaction that brings its
// rows. Every few seconds, Copy brings over the catalog and the ledgers, and takes out of the inbox what those cover.
//
// Invariant: a row leaves the inbox only with a commit of a catalog that was read after the row had left the source's
// outbox, or that counts it as taken.
type Carrier struct{}

// original is a topic on a link's source.
type original struct {
	Number     int      `json:"-"`
	ID         string   `json:"id"`
	Name       string   `json:"name"`
	Generation int64    `json:"generation"`
	Senders    []string `json:"senders"`
	MaxPayload int64    `json:"max_payload"`
	Store      *place   `json:"store"`
	Lineage    string   `json:"lineage"`
	Writes     bool     `json:"-"` // it is no standby itself
}

// readOriginals lists a shard's topics, whatever their version.
func readOriginals(ctx context.Context, q pg.Querier) (topics []original, err error) {
	err = pg.IfInstalled(ctx, q, component, func() error {
		rows, _ := q.Query(ctx, `SELECT number, id::text, name, coalesce((j ->> 'generation')::int8, 0),
				ARRAY(SELECT rolname::text FROM pg_roles WHERE oid = ANY (senders::oid[]) ORDER BY 1), max_payload,
				nullif(j -> 'store', 'null'), coalesce(j #>> '{seat,lineage}', ''), j ->> 'standby_for' IS NULL
			FROM waybill.topic t, to_jsonb(t) j ORDER BY number`) // CollectRows reports the error
		topics, err = pgx.CollectRows(rows, pgx.RowToStructByPos[original])
		return err
	})
	return topics, err
}

func originalsAt(ctx context.Context, shard pg.Endpoint) (topics []original, err error) {
	err = shard.Briefly(ctx, func(conn *pgx.Conn) error {
		topics, err = readOriginals(ctx, conn)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("list the topics on %s: %w", shard.Name, err)
	}
	return topics, nil
}

// supersedes reports whether the target's topic of the same name may be made a standby of t.
func (t original) supersedes(o outbox) bool {
	return o.id == t.ID && (o.generation < t.Generation || o.generation == t.Generation && o.standbyFor != "")
}

// Check finds the topics that cannot be carried, because the target has its own of that name, or a shard has left the file.
func (Carrier) Check(ctx context.Context, from, to site.Site) (found []pg.Finding, err error) {
	topics, err := originalsAt(ctx, from.Home())
	if err != nil {
		return nil, err
	}
	err = to.Home().Briefly(ctx, func(conn *pgx.Conn) error {
		for _, t := range topics {
			o, err := findOutbox(ctx, conn, t.Name)
			if err != nil && !errors.Is(err, ErrNotSetUp) {
				return err
			}
			if err == nil && t.Writes && !t.supersedes(o) {
				found = append(found, pg.NewFinding(pg.KindTopic, t.Name, to.Home().Name,
					"is not the source's, whose messages would stay behind; drop it there"))
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	err = eachOriginal(topics, func(t original) error {
		spec := Spec{Name: t.Name, Site: from}
		absent, err := findAbsent(ctx, spec)
		for _, m := range absent {
			found = append(found, pg.NewFinding(pg.KindTopic, t.Name, from.Home().Name, "is not whole: "+m.stranded(spec).Error()))
		}
		return err
	})
	return found, err
}

// errRival reports a target that has a topic of its own under the name. Check says so.
var errRival = errors.New("the target has its own topic of that name")

// enrol makes sure of a standby on the shard at some position in the target site.
func (t original) enrol(ctx context.Context, conn *pgx.Conn, link string, position int) (outbox, error) {
	o, err := findOutbox(ctx, conn, t.Name)
	switch {
	case err != nil && !errors.Is(err, ErrNotSetUp):
		return o, err
	case err == nil && !t.supersedes(o):
		return o, errRival
	case err == nil && o.standbyFor == link && o.generation == t.Generation:
		return o, nil
	}
	if err := pg.Migrate(ctx, conn, component); err != nil {
		return o, err
	}
	err = withSetupLock(ctx, conn, func(tx pgx.Tx) error {
		o, err = findOutbox(ctx, tx, t.Name)
		if errors.Is(err, ErrNotSetUp) {
			o = outbox{id: t.ID, shard: position}
			if err = o.create(ctx, tx, t.Name); err == nil {
				err = t.describe(ctx, tx, o, "")
			}
		} else if err == nil && !t.supersedes(o) {
			err = errRival
		}
		if err != nil {
			return err
		}
		_, err = tx.Exec(ctx, `UPDATE waybill.topic SET standby_for = $2, generation = $3, carried_senders = $4 WHERE number = $1`,
			o.number, link, t.Generation, t.Senders)
		if err == nil {
			o, err = findOutbox(ctx, tx, t.Name)
		}
		return err
	})
	if err != nil {
		return o, err
	}
	return o, capture.DropSlot(ctx, conn, o.slot()) // of a side that used to write
}

// describe gives a standby the original's settings. Its seat has only the lineage, so it will wake as a database that has moved.
func (t original) describe(ctx context.Context, tx pgx.Tx, o outbox, digest string) error {
	_, err := tx.Exec(ctx, `UPDATE waybill.topic SET carried_senders = $2, max_payload = $3, store = $4,
		seat = jsonb_build_object('lineage', $5::text), carried_digest = $6 WHERE number = $1`,
		o.number, t.Senders, t.MaxPayload, t.Store, t.Lineage, digest)
	return err
}

// enrolSite returns the standby on each shard. The home goes first, since a rival there settles the matter.
func (t original) enrolSite(ctx context.Context, link string, to site.Site) ([]outbox, error) {
	standbys := make([]outbox, len(to.Shards))
	err := eachShard(ctx, to, func(i int, conn *pgx.Conn) (err error) {
		standbys[i], err = t.enrol(ctx, conn, link, i)
		return err
	})
	return standbys, err
}

func eachShard(ctx context.Context, s site.Site, work func(position int, conn *pgx.Conn) error) error {
	for i, shard := range s.Shards {
		if err := shard.Briefly(ctx, func(conn *pgx.Conn) error { return work(i, conn) }); err != nil {
			return fmt.Errorf("shard %s: %w", shard.Name, err)
		}
	}
	return nil
}

// eachOriginal works on the topics that a site writes.
func eachOriginal(topics []original, work func(original) error) error {
	var failures []error
	for _, t := range topics {
		if !t.Writes {
			continue
		}
		if err := work(t); err != nil && !errors.Is(err, errRival) {
			failures = append(failures, fmt.Errorf("carry topic %s: %w", t.Name, err))
		}
	}
	return errors.Join(failures...)
}

// Follow makes standbys of the topics that a link's target wrote until a handover.
func (Carrier) Follow(ctx context.Context, link string, from, to site.Site) error {
	topics, err := originalsAt(ctx, from.Home())
	if err != nil {
		return err
	}
	return eachOriginal(topics, func(t original) error {
		_, err := t.enrolSite(ctx, link, to)
		return err
	})
}

// Copy brings the standbys up to date. If shipped is not nil, it must wait until
// the link has carried all that is committed, so that no message is ahead of its rows.
func (c Carrier) Copy(ctx context.Context, link string, from, to site.Site, shipped func(context.Context) error) error {
	// Standbys are listed first, so that one which a lane makes meanwhile is not taken for that of a dropped topic.
	var standbys []standby
	err := to.Home().Briefly(ctx, func(conn *pgx.Conn) (err error) {
		standbys, err = standbysFor(ctx, conn, link)
		return err
	})
	if err != nil {
		return err
	}
	topics, err := originalsAt(ctx, from.Home())
	if err != nil {
		return err
	}
	for _, s := range standbys {
		if slices.ContainsFunc(topics, func(t original) bool { return t.ID == s.ID }) {
			continue
		}
		if err := eachShard(ctx, to, func(_ int, conn *pgx.Conn) error { return s.remove(ctx, conn, link) }); err != nil {
			return fmt.Errorf("remove the standby of topic %s: %w", s.Name, err)
		}
	}
	return eachOriginal(topics, func(t original) error {
		return (&mirror{original: t, link: link, from: from, to: to, shipped: shipped}).run(ctx)
	})
}

// ownerPatience is how long a switchover's pause waits for attempts that are under way. The rest are repeated.
const ownerPatience = 500 * time.Millisecond

// Drain is Copy behind a fence, at the sight of which each owner stores its last acknowledgements and leaves.
func (c Carrier) Drain(ctx context.Context, link string, from, to site.Site) error {
	deadline := time.Now().Add(ownerPatience)
	err := from.Home().Briefly(ctx, func(conn *pgx.Conn) error {
		topics, err := readOriginals(ctx, conn)
		if err != nil {
			return err
		}
		return eachOriginal(topics, func(t original) error {
			return awaitRelease(ctx, conn, outbox{number: t.Number}.job(t.Name), deadline)
		})
	})
	if err != nil {
		return err
	}
	return c.Copy(ctx, link, from, to, nil)
}

func awaitRelease(ctx context.Context, conn *pgx.Conn, j job.Job, deadline time.Time) error {
	for time.Now().Before(deadline) {
		if owned, err := j.Owned(ctx, conn); err != nil || !owned {
			return err
		}
		if err := pg.Sleep(ctx, 5*time.Millisecond); err != nil {
			return err
		}
	}
	return nil
}

// standby names one on a link's target.
type standby struct{ ID, Name string }

func standbysFor(ctx context.Context, q pg.Querier, link string) ([]standby, error) {
	return pg.Stored[standby](ctx, q, component, `SELECT jsonb_build_object('ID', id, 'Name', name)
		FROM waybill.topic t WHERE to_jsonb(t) ->> 'standby_for' = `+pg.Literal(link))
}

// Forget removes a link's standbys from one shard of its target.
func (Carrier) Forget(ctx context.Context, link string, conn *pgx.Conn) error {
	standbys, err := standbysFor(ctx, conn, link)
	for _, s := range standbys {
		err = errors.Join(err, s.remove(ctx, conn, link))
	}
	return err
}

func (s standby) remove(ctx context.Context, conn *pgx.Conn, link string) error {
	o, err := findOutbox(ctx, conn, s.Name)
	if errors.Is(err, ErrNotSetUp) || err == nil && (o.id != s.ID || o.standbyFor != link) {
		return nil
	}
	if err != nil {
		return err
	}
	return o.remove(ctx, conn, s.Name, func(tx pgx.Tx) error {
		if _, err := o.lockStandby(ctx, tx); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, "DELETE FROM waybill.topic_inbox WHERE topic = $1", o.id)
		return err
	})
}

// lockStandby keeps a standby from waking until tx ends, and returns its digest. It fails with errRival if that has woken.
func (o outbox) lockStandby(ctx context.Context, tx pgx.Tx) (digest string, err error) {
	if _, err := tx.Exec(ctx, pg.OriginTopic.MarkSQL()); err != nil { // passes a fence
		return "", err
	}
	err = tx.QueryRow(ctx, "SELECT carried_digest FROM waybill.topic WHERE number = $1 AND standby_for IS NOT NULL FOR NO KEY UPDATE",
		o.number).Scan(&digest)
	if errors.Is(err, pgx.ErrNoRows) {
		return "", errRival
	}
	return digest, err
}
