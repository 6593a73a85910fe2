package lifecycle

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
)

// knownTable is a name that the group has moved rows under, on one shard.
type knownTable struct {
	Name      pg.Name  `json:"name"`
	RenamedTo *pg.Name `json:"renamed_to"` // set once the group has followed it
	Now       *pg.Name `json:"now"`        // what that table is called today; nil if it is gone
	Taken     bool     `json:"taken"`      // some table has the name
}

// It reads through JSON, because a dry run may meet a schema without the newer columns.
const knownTablesSQL = `SELECT to_jsonb(t) || jsonb_build_object('taken', to_regclass(name) IS NOT NULL, 'now',
	  (SELECT oid::regclass FROM pg_class WHERE relkind = 'p' AND oid::regclass::text = coalesce(to_jsonb(t) ->> 'relation', name)))
	FROM waybill.lifecycle_tables t WHERE group_name = $1 ORDER BY name`

func (ad admission) lists(name pg.Name) bool { return slices.Contains(ad.Tables, name) }

// followRenames goes on under a table's new name if the group lists that in place
// of the old one. Any other rename would leave rows behind, and is refused.
func (ad admission) followRenames(ctx context.Context, st *stage) error {
	for _, sh := range st.shards {
		if !sh.installed {
			continue
		}
		rows, _ := sh.control.Query(ctx, knownTablesSQL, ad.Name) // CollectRows reports the error
		known, err := pgx.CollectRows(rows, pgx.RowTo[knownTable])
		// Former names come first, so that a further rename updates them.
		for _, t := range known {
			if t.RenamedTo != nil && sh == ad.home() && !ad.lists(t.Name) {
				ad.renames[t.Name] = *t.RenamedTo
			}
		}
		for i := 0; i < len(known) && err == nil; i++ {
			err = ad.followRename(ctx, st, sh, known[i])
		}
		if err != nil {
			return err
		}
	}
	return ad.readTables(ctx, st)
}

func (ad admission) followRename(ctx context.Context, st *stage, sh *shard, t knownTable) error {
	if t.RenamedTo != nil || t.Now == nil {
		return nil
	}
	now := *t.Now
	atHome, followed := ad.renames[t.Name]
	switch {
	case followed && now != atHome && st.index == 0:
		return &pg.UserError{
			What: fmt.Sprintf("table %s is called %s on %s, and %s on %s", t.Name, atHome, ad.home().Name, now, sh.Name),
			Next: "give it one name on every shard",
		}
	case followed:
		return ad.rename(ctx, sh, t, atHome)
	case now == t.Name || t.Taken && ad.lists(now):
		return nil
	case !ad.lists(t.Name) && ad.lists(now):
		return ad.rename(ctx, sh, t, now)
	case !ad.lists(t.Name):
		return nil
	}
	next := fmt.Sprintf("list %s in its place under the group's tables, or rename it back", now)
	if st.index > 0 {
		next = "rename it back"
	} else if t.Taken {
		next = fmt.Sprintf("another table has its name now, so add %s to the group's tables, or drop it", now)
	}
	return &pg.UserError{What: fmt.Sprintf("table %s on %s was renamed to %s", t.Name, sh.Name, now), Next: next}
}

// rename brings a shard's records, and its table if need be, to a new name.
func (ad admission) rename(ctx context.Context, sh *shard, t knownTable, to pg.Name) error {
	if sh == ad.home() {
		for former, current := range ad.renames {
			if current == t.Name {
				ad.renames[former] = to
			}
		}
		ad.renames[t.Name] = to
	}
	if ad.readOnly {
		return nil
	}
	err := pg.WithShortLocks(ctx, sh.work, "rename "+t.Name.String(), func(tx pgx.Tx) error {
		if err := partition.Rename(ctx, tx, *t.Now, to); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, `WITH
			parts AS (UPDATE waybill.lifecycle_parts SET root = $3 WHERE group_name = $1 AND root = $2),
			columns AS (UPDATE waybill.lifecycle_columns SET root = $3 WHERE group_name = $1 AND root = $2
			  AND NOT EXISTS (SELECT FROM waybill.lifecycle_columns WHERE group_name = $1 AND root = $3)),
			receipts AS (UPDATE waybill.lifecycle_receipts SET root = $3 WHERE group_name = $1 AND root = $2)
			UPDATE waybill.lifecycle_tables SET renamed_to = $3 WHERE group_name = $1 AND $2 IN (name, renamed_to)`,
			ad.Name, t.Name.String(), to.String())
		return err
	})
	if err != nil {
		return fmt.Errorf("follow the renaming of %s to %s on %s: %w", t.Name, to, sh.Name, err)
	}
	return nil
}

// recordTables notes which table has each of the group's names.
func (ad admission) recordTables(ctx context.Context, st *stage) error {
	if ad.readOnly {
		return nil
	}
	for _, sh := range st.shards {
		for name, table := range sh.tables {
			_, err := sh.control.Exec(ctx, `UPDATE waybill.lifecycle_tables SET relation = $2::oid, renamed_to = NULL
				WHERE name = $1 AND (relation::oid IS DISTINCT FROM $2::oid OR renamed_to IS NOT NULL)`, name.String(), table.OID)
			if err != nil {
				return fmt.Errorf("%s: %w", sh.Name, err)
			}
		}
	}
	return nil
}
