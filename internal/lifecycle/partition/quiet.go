package partition

import (
	"context"
	_ "embed"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// Event is a kind of write, as pg_trigger.tgtype has it.
type Event int

// The events.
const (
	Insert Event = 1 << 2
	Delete Event = 1 << 3
	Update Event = 1 << 4
)

// Write says where a statement writes rows that live on elsewhere. To the
// application they are neither new nor deleted.
type Write struct {
	Events     Event
	Parent     *Table // set if the statement names it
	Partitions []Partition

	// Catalog must see what is committed now. It is the transaction itself, unless that has an older snapshot.
	Catalog pg.Querier
}

// Through describes a write to some windows of the table by its own name.
func (t *Table) Through(tx pgx.Tx, events Event, windows ...segment.Window) Write {
	w := Write{Events: events, Parent: t, Catalog: tx}
	for _, p := range t.Partitions {
		if slices.ContainsFunc(windows, p.Window.Overlaps) {
			w.Partitions = append(w.Partitions, p)
		}
	}
	return w
}

// reaction is a trigger or a rule.
type reaction struct {
	Table, What string // as ALTER TABLE takes them
	Mode        string // as pg_trigger.tgenabled has it
	Needed      bool   // it enforces a constraint, or is Waybill's own
}

//go:embed reactions.sql
var reactionsSQL string

var enable = map[string]string{"O": " ENABLE ", "R": " ENABLE REPLICA ", "A": " ENABLE ALWAYS "}

// Quietly runs work without the application's triggers and rules. Replica mode
// silences most of them at no cost. The rest, and all of them for a role that
// may not use it, are disabled and enabled again within the transaction, so no
// other session ever finds them off.
func (w Write) Quietly(ctx context.Context, tx pgx.Tx, work func() error) error {
	reactions, err := w.reactions(ctx, tx)
	if err != nil {
		return err
	}
	// New rows must still pass the constraints that triggers enforce.
	checked := w.Events == Insert && slices.ContainsFunc(reactions, func(r reaction) bool { return r.Needed && r.Mode == "O" })
	silent, after := "R", []string{}
	if len(reactions) > 0 && !checked {
		replica, err := enterReplicaMode(ctx, tx)
		if err != nil {
			return err
		}
		if replica {
			silent, after = "O", []string{"SET LOCAL session_replication_role = DEFAULT"}
		}
	}
	var disable []string
	for _, r := range reactions {
		if !r.Needed && r.Mode != silent {
			disable = append(disable, "ALTER TABLE ONLY "+r.Table+" DISABLE "+r.What)
			// A table with deferred checks pending cannot be altered.
			after = append(after, "SET CONSTRAINTS ALL IMMEDIATE; ALTER TABLE ONLY "+r.Table+enable[r.Mode]+r.What)
		}
	}
	if len(disable) > 0 {
		if err := pg.ExecWithShortLocks(ctx, tx, "silence triggers", strings.Join(disable, ";")); err != nil {
			return err
		}
	}
	if err := work(); err != nil || len(after) == 0 {
		return err
	}
	_, err = tx.Exec(ctx, strings.Join(after, ";"))
	return err
}

// reactions takes the write's own lock first, which keeps new triggers away.
func (w Write) reactions(ctx context.Context, tx pgx.Tx) ([]reaction, error) {
	var parent uint32
	var oids []uint32
	var names []string
	if w.Parent != nil {
		parent, names = w.Parent.OID, []string{"ONLY " + w.Parent.Name.SQL()}
	}
	for _, p := range w.Partitions {
		if !p.Unmovable {
			oids, names = append(oids, p.OID), append(names, p.Name.SQL())
		}
	}
	if _, err := tx.Exec(ctx, "LOCK "+strings.Join(names, ", ")+" IN ROW EXCLUSIVE MODE"); err != nil {
		return nil, err
	}
	rows, _ := w.Catalog.Query(ctx, reactionsSQL, parent, oids, int(w.Events)) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowToStructByPos[reaction])
}

// enterReplicaMode reports false if the role may not.
func enterReplicaMode(ctx context.Context, tx pgx.Tx) (entered bool, err error) {
	_, err = tx.Exec(ctx, "DO $$ BEGIN SET LOCAL session_replication_role = replica; EXCEPTION WHEN insufficient_privilege THEN END $$")
	if err == nil {
		err = tx.QueryRow(ctx, "SELECT current_setting('session_replication_role') = 'replica'").Scan(&entered)
	}
	return entered, err
}
