package lifecycle

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/pg"
	"waybill/internal/site"
	"waybill/internal/trust"
)

// admission makes sure that a connected stage's databases and tables are the ones that the group worked on before.
type admission struct{ *session }

func (ad admission) admit(ctx context.Context, st *stage) error {
	if err := ad.requireOwnSource(ctx, st); err != nil {
		return err
	}
	for _, sh := range st.shards {
		if err := ad.requireOwnShard(ctx, st, sh); err != nil {
			return err
		}
	}
	if err := ad.noteTurn(ctx, st); err != nil {
		return err
	}
	if st.index == 0 && st.turned {
		if err := ad.inherit(ctx); err != nil {
			return err
		}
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
		if err := ad.requireSource(ctx, sh, present); err != nil {
			return err
		}
	}
	return nil
}

// requireOwnShard holds the command unless a shard is the one that the first stage's home has on record.
// Rows that went to a copy would be lost, and those that an older copy still has would move twice.
func (ad admission) requireOwnShard(ctx context.Context, st *stage, sh *shard) error {
	home, key := ad.home(), st.Site.Name+"/"+sh.Name
	if sh == home || !home.installed {
		return nil
	}
	var recorded trust.Seat
	err := home.control.QueryRow(ctx, `SELECT coalesce(
		(SELECT to_jsonb(g) -> 'seats' -> $2::text FROM waybill.lifecycle_groups g WHERE name = $1), '{}')`, ad.Name, key).Scan(&recorded)
	if err != nil {
		return fmt.Errorf("%s: %w", home.Name, err)
	}
	present, err := pg.FindSeat(ctx, sh.control, sh.Endpoint)
	if err != nil {
		return err
	}
	foreign := recorded.Identity != "" && !recorded.Keeps(present)
	if foreign && !ad.Options.AcceptSource {
		return &pg.UserError{
			What:  fmt.Sprintf("held, because %s is not the database that stage %s has used", sh.Endpoint, st.Name),
			Cause: "that was last seen at " + strings.Join(recorded.Addresses, " or "),
			Next:  "correct the file; or, if this one has taken its place, run " + ad.Command("run", "--accept-source"),
		}
	}
	if ad.readOnly {
		return nil
	}
	if foreign {
		if _, err := st.shards[0].control.Exec(ctx, unsettleSQL, ad.Name); err != nil {
			return err
		}
	}
	_, err = home.control.Exec(ctx, `UPDATE waybill.lifecycle_groups SET seats = jsonb_set(coalesce(seats, '{}'), ARRAY[$2::text], $3) WHERE name = $1`,
		ad.Name, key, recorded.Updated(present, ""))
	return err
}

// sourceRecord is what a shard knows of the first stage's home.
type sourceRecord struct {
	Seat  trust.Seat `json:"source"`
	Turns int64      `json:"source_turns"`
}

func (ad admission) requireSource(ctx context.Context, sh *shard, present trust.Seat) error {
	var recorded sourceRecord
	if sh.installed { // through JSON, because a dry run may meet a schema without the columns
		err := sh.control.QueryRow(ctx, `SELECT coalesce(
			(SELECT to_jsonb(g) - 'last_report' FROM waybill.lifecycle_groups g WHERE name = $1), '{}')`, ad.Name).Scan(&recorded)
		if err != nil {
			return fmt.Errorf("%s: %w", sh.Name, err)
		}
	}
	first := ad.stages[0]
	wasSource := func(other site.Site) bool { return slices.Contains(recorded.Seat.Addresses, other.Home().Address()) }
	handedOver := first.writer.Turns > recorded.Turns && slices.ContainsFunc(first.writer.Others, wasSource)
	foreign := recorded.Seat.Identity != "" && !recorded.Seat.Keeps(present) && !handedOver
	if foreign && !ad.Options.AcceptSource {
		return ad.foreignSource(recorded.Seat)
	}
	if ad.readOnly {
		return nil
	}
	if foreign { // a backup or a standby may have rows that its original went on to move
		if _, err := ad.home().control.Exec(ctx, unsettleSQL, ad.Name); err != nil {
			return err
		}
		first.turned, first.drained = true, false
	}
	_, err := sh.control.Exec(ctx, `INSERT INTO waybill.lifecycle_groups (name, source, source_turns) VALUES ($1, $2, $3)
		ON CONFLICT (name) DO UPDATE SET source = $2, source_turns = $3`, ad.Name, recorded.Seat.Updated(present, ""), first.writer.Turns)
	if err != nil {
		return fmt.Errorf("%s: %w", sh.Name, err)
	}
	return nil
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
