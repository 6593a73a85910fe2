package partition

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// Label is one value of an enum. A renaming keeps its OID.
type Label struct {
	OID  int64  `json:"oid"`
	Name string `json:"name"`
}

// Relabeling is the labels of one enum that were renamed, in the enum's order.
type Relabeling struct {
	From []string `json:"from"`
	To   []string `json:"to"`
}

func (r Relabeling) apply(label string) string {
	if at := slices.Index(r.From, label); at >= 0 {
		return r.To[at]
	}
	return label
}

// relabelings goes by OID within one database. In a copy of it, positions count if no label was added.
func relabelings(before, now map[string][]Label, sameTable bool) map[string]Relabeling {
	found := map[string]Relabeling{}
	for enum, labels := range before {
		for i, old := range labels {
			at := slices.IndexFunc(now[enum], func(l Label) bool { return l.OID == old.OID })
			if !sameTable {
				if at = i; len(now[enum]) != len(labels) {
					break
				}
			}
			if at >= 0 && now[enum][at].Name != old.Name {
				found[enum] = Relabeling{append(found[enum].From, old.Name), append(found[enum].To, now[enum][at].Name)}
			}
		}
	}
	return found
}

// Relabeled is what has become of an enum's labels since the file with an id was written.
func (h History) Relabeled(enum string, id int64) (all Relabeling) {
	renamings := h.RenamingsAfter(id)
	for _, label := range h.Enums[enum] {
		then, existed := label.Name, true
		for _, r := range slices.Backward(renamings) {
			step := r.Labels[enum]
			existed = existed && (slices.Contains(step.To, then) || !slices.Contains(step.From, then)) // or it took a name that was given up
			then = Relabeling{From: step.To, To: step.From}.apply(then)
		}
		if existed && then != label.Name {
			all.From, all.To = append(all.From, then), append(all.To, label.Name)
		}
	}
	return all
}

// SQL gives the present label for a text. PostgreSQL and DuckDB differ only in how they quote.
func (r Relabeling) SQL(text string, quote func(string) string) string {
	if len(r.From) == 0 {
		return text
	}
	var cases strings.Builder
	for i, from := range r.From {
		fmt.Fprintf(&cases, " WHEN %s THEN %s", quote(from), quote(r.To[i]))
	}
	return fmt.Sprintf("(CASE %s%s ELSE %[1]s END)", text, cases.String())
}

// rename acts only where the old labels stand in their old order, since other tables and groups may share the enum.
func (r Relabeling) rename(ctx context.Context, tx pgx.Tx, enum string) error {
	var present []string
	err := tx.QueryRow(ctx, `SELECT ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = to_regtype($1) AND enumlabel = ANY ($2::text[])
		ORDER BY enumsortorder)`, enum, slices.Concat(r.From, r.To)).Scan(&present)
	if err != nil || !slices.Equal(present, r.From) {
		return err
	}
	var aside, back strings.Builder
	for i, from := range r.From {
		fmt.Fprintf(&aside, "ALTER TYPE %s RENAME VALUE %s TO 'waybill_renamed_%d';", enum, pg.Literal(from), i)
		fmt.Fprintf(&back, "ALTER TYPE %s RENAME VALUE 'waybill_renamed_%d' TO %s;", enum, i, pg.Literal(r.To[i]))
	}
	_, err = tx.Exec(ctx, aside.String()+back.String())
	return err
}
