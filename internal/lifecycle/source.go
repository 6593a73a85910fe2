package lifecycle

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// source is the first stage's home. A copy of that database has the same parts
// and receipts, and with them would replace the original's rows and files.
// A logical copy has another identity, and a physical one only another address.
type source struct {
	Identity string `json:"source_identity"`
	Address  string `json:"source_address"`
}

// requireOwnSource holds the command unless this first stage is the one that a stage has on record.
func (s *session) requireOwnSource(ctx context.Context, st *stage) error {
	identity, err := pg.Identity(ctx, s.home().control)
	if err != nil {
		return err
	}
	present, keepers := source{identity, s.home().Address()}, st.shards
	if st.index == 0 {
		keepers = keepers[:1]
	}
	for _, sh := range keepers {
		recorded, err := s.recordedSource(ctx, sh)
		if err != nil {
			return fmt.Errorf("%s: %w", sh.Name, err)
		}
		if recorded != (source{}) && recorded != present && !s.Options.AcceptSource {
			return s.foreignSource(recorded, present)
		}
		if recorded == present || s.readOnly {
			continue
		}
		_, err = sh.control.Exec(ctx, `INSERT INTO waybill.lifecycle_groups (name, source_identity, source_address) VALUES ($1, $2, $3)
			ON CONFLICT (name) DO UPDATE SET source_identity = $2, source_address = $3`, s.Name, present.Identity, present.Address)
		if err != nil {
			return fmt.Errorf("%s: %w", sh.Name, err)
		}
	}
	return nil
}

// recordedSource reads through JSON, because a dry run may meet a schema without these columns.
func (s *session) recordedSource(ctx context.Context, sh *shard) (recorded source, err error) {
	if !sh.installed {
		return recorded, nil
	}
	err = sh.control.QueryRow(ctx, "SELECT to_jsonb(g) FROM waybill.lifecycle_groups g WHERE name = $1", s.Name).Scan(&recorded)
	if errors.Is(err, pgx.ErrNoRows) {
		return recorded, nil
	}
	return recorded, err
}

func (s *session) foreignSource(recorded, present source) error {
	cause := "its later stages were filled from " + recorded.Address
	if recorded.Address == present.Address {
		cause = "its later stages were filled from another database at that address"
	}
	return &pg.UserError{
		What:  fmt.Sprintf("held, because %s may be a copy of the group's first stage", s.home().Endpoint),
		Cause: cause,
		Next: "a copy needs later stages and an archive of its own; if it has them, or has taken the original's place, run " +
			s.runCommand("--accept-source"),
	}
}
