package state

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/rows"
	"waybill/internal/task"
)

// Registration is a row of waybill.reader: a link, as one of its source shards knows it.
type Registration struct {
	Link        string     `json:"link"`
	Name        string     `json:"name"`
	Slot        string     `json:"slot"`
	Publication change.OID `json:"publication,string"` // the one that the slot was made after
	Targets     []Peer     `json:"targets"`

	Memo json.RawMessage `json:"memo"` // of what the targets store, for status while they are away

	Parts rows.Rules `json:"parts"` // each rule's table, with the parts that it has on this shard
}

// Recall gives rules the parts that they have on this shard. The link's row has those of whichever shard stored it last.
func (r Registration) Recall(rules rows.Rules) rows.Rules {
	recalled := slices.Clone(rules)
	for i, rule := range recalled {
		renamed := slices.IndexFunc(r.Parts, func(old rows.Rule) bool { return old.Subject == rule.Subject })
		if known := r.Parts.Remembered(rule.Schema, rule.Table); known != nil {
			recalled[i].Parts = known.Parts
		} else if renamed >= 0 {
			recalled[i].Parts = r.Parts[renamed].Parts
		}
	}
	return recalled
}

// StoreParts puts the rules' parts in a link's entry.
func StoreParts(ctx context.Context, conn *pgx.Conn, linkID string, rules rows.Rules) error {
	var parts rows.Rules
	for _, r := range rules {
		parts = append(parts, rows.Rule{Schema: r.Schema, Table: r.Table, Subject: r.Subject, Parts: r.Parts})
	}
	_, err := conn.Exec(ctx, "UPDATE waybill.reader SET parts = $2 WHERE link = $1", pg.Once, linkID, asJSON(parts))
	return err
}

func readRegistrations(ctx context.Context, q pg.Querier) ([]Registration, error) {
	return pg.Stored[Registration](ctx, q, SourceTables, "SELECT to_jsonb(r) FROM waybill.reader r ORDER BY link")
}

// ReadRegistration returns a link's entry, or a zero one.
func ReadRegistration(ctx context.Context, q pg.Querier, linkID string) (Registration, error) {
	all, err := readRegistrations(ctx, q)
	return findRegistration(all, linkID), err
}

func findRegistration(all []Registration, linkID string) Registration {
	if at := slices.IndexFunc(all, func(r Registration) bool { return r.Link == linkID }); at >= 0 {
		return all[at]
	}
	return Registration{}
}

// StoreMemo puts a memo in a link's entry. Members of pg_monitor can read it.
func StoreMemo(ctx context.Context, conn *pgx.Conn, linkID string, memo json.RawMessage) error {
	return pg.WithShortLocks(ctx, conn, "note the link's status", func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, "SET LOCAL synchronous_commit = off; UPDATE waybill.reader SET memo = "+pg.Literal(string(memo))+
			" WHERE link = "+pg.Literal(linkID))
		return err
	})
}

// RegisteredFor lists a source's readers that ship to the Spec's target, going by addresses alone.
func RegisteredFor(ctx context.Context, q pg.Querier, spec Spec) ([]Registration, error) {
	all, err := readRegistrations(ctx, q)
	return slices.DeleteFunc(all, func(r Registration) bool {
		return spec.Name != "" && r.Name != "" && r.Name != spec.Name || !slices.ContainsFunc(r.Targets, func(p Peer) bool {
			return slices.ContainsFunc(spec.To.Shards, func(shard pg.Endpoint) bool { return shard.Address() == p.Address })
		})
	}), err
}

// Register brings the link's entry on a source shard up to date, and returns it.
// reached has a connection to each target shard, or nil for one that is away.
func (l *Link) Register(ctx context.Context, conn *pgx.Conn, source int, reached []*pgx.Conn) (Registration, error) {
	peers := make([]Peer, len(reached))
	identifying := task.Go(func() error {
		return errors.Join(task.Each(reached, func(i int, target *pgx.Conn) error { return peers[i].read(ctx, target) })...)
	})
	known, migrated, err := lookAtReaders(ctx, conn)
	if err := cmp.Or(err, identifying.Wait()); err != nil {
		return Registration{}, err
	}
	entry := findRegistration(known, l.ID)
	if entry.Link != "" {
		return l.writeEntry(ctx, conn, entry, peers, migrated)
	}
	// Only a new link waits for one that is being dropped.
	err = pg.LockRegistration.Holding(ctx, conn, func() (err error) {
		entry, err = l.writeEntry(ctx, conn, Registration{Link: l.ID, Slot: l.Slot(source)}, peers, false)
		if err != nil || len(known) == 0 {
			return err
		}
		first := slices.IndexFunc(reached, func(conn *pgx.Conn) bool { return conn != nil })
		return l.dropOrphans(ctx, conn, reached[first], entry.Targets[first])
	})
	return entry, err
}

func lookAtReaders(ctx context.Context, conn *pgx.Conn) (known []Registration, migrated bool, err error) {
	err = pg.Together(ctx, conn, pg.Into(ctx, &known, readRegistrations), func(q pg.Querier) (err error) {
		migrated, err = pg.Migrated(ctx, q, SourceTables)
		return err
	})
	return known, migrated, err
}

// writeEntry keeps what it knew of a target shard that has not been read now.
func (l *Link) writeEntry(ctx context.Context, conn *pgx.Conn, entry Registration, targets []Peer, migrated bool) (Registration, error) {
	if !migrated {
		if err := pg.Migrate(ctx, conn, SourceTables); err != nil {
			return entry, err
		}
	}
	for i, shard := range l.To.Shards {
		if at := slices.IndexFunc(entry.Targets, func(p Peer) bool { return p.Name == shard.Name }); at >= 0 && targets[i].Identity == "" {
			targets[i] = entry.Targets[at]
		}
		targets[i].Name, targets[i].Address = shard.Name, shard.Address()
	}
	if err := l.refuseCopiedTarget(entry, targets); err != nil {
		return entry, err
	}
	if entry.Name == l.Label && slices.Equal(entry.Targets, targets) {
		return entry, nil
	}
	entry.Name, entry.Targets = l.Label, targets
	_, err := conn.Exec(ctx, `INSERT INTO waybill.reader (link, name, slot, targets) VALUES ($1, $2, $3, $4)
		ON CONFLICT (link) DO UPDATE SET name = $2, targets = $4`, pg.Once, entry.Link, entry.Name, entry.Slot, asJSON(targets))
	return entry, err
}

// read needs a database that has had pg.Migrate. It passes over one that is away.
func (p *Peer) read(ctx context.Context, conn *pgx.Conn) error {
	if conn == nil {
		return nil
	}
	return pg.Together(ctx, conn, func(q pg.Querier) error {
		return q.QueryRow(ctx, "SELECT id::text FROM waybill.identity").Scan(&p.Identity)
	}, func(q pg.Querier) error {
		err := q.QueryRow(ctx, "SELECT system_identifier::text FROM pg_control_system()").Scan(&p.Cluster)
		if pg.Code(err) == pg.InsufficientPrivilege {
			return nil
		}
		return err
	})
}

// dropOrphans removes the slots of earlier links to a target that was made anew.
// Nothing would ever read them, and they would fill the source's disk.
func (l *Link) dropOrphans(ctx context.Context, source, targetConn *pgx.Conn, target Peer) error {
	earlier, err := RegisteredFor(ctx, source, l.Spec)
	if err != nil || len(earlier) <= 1 {
		return err
	}
	alive, err := ReadRows(ctx, targetConn)
	if err != nil {
		return err
	}
	for _, r := range earlier {
		var active bool
		err := source.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1 AND active)", r.Slot).Scan(&active)
		if err != nil {
			return err
		}
		at := slices.IndexFunc(r.Targets, func(p Peer) bool { return sameAddress(p, target) })
		switch {
		case at < 0 || active || slices.ContainsFunc(alive, func(row Row) bool { return row.ID == r.Link }):
		case target.Cluster == "" || r.Targets[at].Cluster != target.Cluster:
			// An address such as localhost means another server on each machine.
			slog.Warn("an idle slot served another server at the target's address; "+
				"if that is gone, drop the slot with pg_drop_replication_slot()", "slot", r.Slot)
		default:
			slog.Info("dropping the slot of an earlier link that its target no longer knows", "slot", r.Slot)
			if err := Unregister(ctx, source, r.Link); err != nil {
				return err
			}
		}
	}
	return nil
}

// EnsureSlot replaces a slot that is dead, or older than the publication:
// decoding reads the catalogs of the past, where that would be missing.
func (r Registration) EnsureSlot(ctx context.Context, conn pg.Querier) error {
	name := Row{ID: r.Link}.Publication()
	var publication change.OID
	var slot capture.Slot
	err := pg.Together(ctx, conn, func(q pg.Querier) error {
		if err := q.QueryRow(ctx, "SELECT oid FROM pg_publication WHERE pubname = $1", name).Scan(&publication); err != nil {
			return fmt.Errorf("read publication %s: %w", name, err)
		}
		return nil
	}, func(q pg.Querier) (err error) {
		slot, err = capture.ReadSlot(ctx, q, r.Slot)
		return err
	}, func(q pg.Querier) error { return capture.ReleaseSlot(ctx, q, r.Slot) })
	if err != nil || slot.Usable && publication == r.Publication {
		return err
	}
	if slot.Exists {
		if err := capture.DropSlot(ctx, conn, r.Slot); err != nil {
			return err
		}
	}
	return pg.Together(ctx, conn, pg.Do(ctx, "UPDATE waybill.reader SET publication = $2 WHERE link = $1", r.Link, publication),
		func(q pg.Querier) error { return capture.CreateSlot(ctx, q, r.Slot) })
}
