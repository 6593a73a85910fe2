package lifecycle

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/pg"
	"waybill/internal/trust"
)

// admission makes sure that a connected stage's databases and tables are the ones that the group worked on before.
type admission struct{ *session }

func (ad admission) admit(ctx context.Context, st *stage) error {
	if err := ad.requireOwnSource(ctx, st); err != nil {
		return err
	}
	if err := ad.followRenames(ctx, st); err != nil {
		return err
	}
	return ad.recordTables(ctx, st)
}

// requireOwnSource holds the command unless the first stage's home is the one that a stage has on record.
// A copy has the same parts and receipts, and with them would replace the original's rows and files.
func (ad admission) requireOwnSource(ctx context.Context, st *stage) error {
	present, err := pg.FindSeat(ctx, ad.home().control, ad.home().Endpoint)
	if err != nil {
		return err
	}
	keepers := st.shards
	if st.index == 0 {
		keepers = keepers[:1]
	}
	for _, sh := range keepers {
		recorded, err := ad.recordedSource(ctx, sh)
		if err != nil {
			return fmt.Errorf("%s: %w", sh.Name, err)
		}
		if recorded.Identity != "" && !recorded.Keeps(present) && !ad.Options.AcceptSource {
			return ad.foreignSource(recorded)
		}
		if ad.readOnly {
			continue
		}
		_, err = sh.control.Exec(ctx, `INSERT INTO waybill.lifecycle_groups (name, source) VALUES ($1, $2)
			ON CONFLICT (name) DO UPDATE SET source = excluded.source`, ad.Name, recorded.Updated(present, ""))
		if err != nil {
			return fmt.Errorf("%s: %w", sh.Name, err)
		}
	}
	return nil
}

// recordedSource reads through JSON, because a dry run may meet a schema without the column.
func (ad admission) recordedSource(ctx context.Context, sh *shard) (recorded trust.Seat, err error) {
	if sh.installed {
		err = sh.control.QueryRow(ctx, `SELECT coalesce(
			(SELECT to_jsonb(g) -> 'source' FROM waybill.lifecycle_groups g WHERE name = $1), '{}')`, ad.Name).Scan(&recorded)
	}
	return recorded, err
}

func (ad admission) foreignSource(recorded trust.Seat) error {
	cause := "its later stages were filled from " + strings.Join(recorded.Addresses, " or ")
	if slices.Contains(recorded.Addresses, ad.home().Address()) {
		cause = "its later stages were filled from another database at that address"
	}
	return &pg.UserError{
		What:  fmt.Sprintf("held, because %s may be a copy of the group's first stage", ad.home().Endpoint),
		Cause: cause,
		Next: "a copy needs later stages and an archive of its own; if it has them, or has taken the original's place, run " +
			ad.Command("run", "--accept-source"),
	}
}
