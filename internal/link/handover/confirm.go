package handover

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/fault"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/unstreamed"
)

// The fence cannot stop a superuser, nor DDL unless Waybill's role is one. So the last step before the decision looks.

// lastLook is a shard of the old source, after the drain.
type lastLook struct {
	fingerprint string
	position    change.LSN
}

// confirm fails if anything has changed on the old source that the drain may have missed.
func (m *move) confirm(ctx context.Context) error {
	drained, err := m.lanesAt(ctx, make([]lastLook, len(m.To.Shards)))
	if err != nil {
		return err
	}
	if err := fault.At(ctx, "noted"); err != nil {
		return err
	}
	looks, err := m.lookAtSource(ctx)
	if err != nil {
		return err
	}
	if err := m.requireObjectsCarried(ctx); err != nil {
		return err
	}
	if m.survey != nil {
		if err := m.survey.RequireUnrefreshed(ctx, m.follower.home(), slices.Concat(m.old.Ignored, m.old.From.Ignore)); err != nil {
			return err
		}
	}
	now, err := m.lanesAt(ctx, looks)
	if err != nil {
		return err
	}
	for target := range now {
		for source, lane := range now[target] {
			switch {
			case lane.Fingerprint != looks[source].fingerprint:
				return gotPast("a change of schema")
			case lane.RowsApplied != drained[target][source].RowsApplied, lane.Owes():
				return gotPast("a write, as from a session in replica mode,")
			}
		}
	}
	return m.leader.each("flush", func(_ int, conn *pgx.Conn) error {
		problems, err := schema.NotFollowed(ctx, conn, m.old.ID, m.old.Ignored)
		if err != nil {
			return err
		}
		if problems.Alarm != "" { // from DDL since the comparison
			return refusal(problems.Alarm, "mend that, and try again")
		}
		return m.Last.Rehearse(ctx, conn)
	})
}

func gotPast(what string) error {
	return &pg.UserError{What: fmt.Sprintf("%s got past the fence", what), Next: "stop what makes it, and try again"}
}

func (m *move) lookAtSource(ctx context.Context) ([]lastLook, error) {
	if err := m.awaitWriters(ctx, m.follower); err != nil {
		return nil, err
	}
	looks := make([]lastLook, len(m.To.Shards))
	return looks, m.follower.each("look behind the fence", func(i int, conn *pgx.Conn) error {
		switch witness, err := m.Last.Fence().Witness(ctx, conn); {
		case err != nil:
			return err
		case witness.Tables != m.witnesses[i].Tables:
			return gotPast("a change to the tables or their triggers")
		case witness.LargeObjects != m.witnesses[i].LargeObjects:
			return gotPast("a change to a large object")
		}
		fingerprint, err := schema.Fingerprint(ctx, conn)
		if err != nil {
			return err
		}
		position, err := m.old.Beat(ctx, conn)
		looks[i] = lastLook{fingerprint, position}
		return err
	})
}

// requireObjectsCarried finds a write into a large object, which leaves the witness as it was.
func (m *move) requireObjectsCarried(ctx context.Context) error {
	if m.witnesses[0].LargeObjects == "" {
		return nil
	}
	job := unstreamed.Job{Link: m.old.ID, Selection: m.old.Selection(), Ignore: m.old.Ignored}
	for _, target := range m.leader.conns {
		switch changed, err := job.ObjectsChanged(ctx, m.follower.home(), target); {
		case err != nil:
			return err
		case changed:
			return gotPast("a write to a large object")
		}
	}
	return nil
}

// lanesAt reads the lanes, by target and then by source, once each has reached its source's position.
func (m *move) lanesAt(ctx context.Context, sources []lastLook) ([][]cursor.Stored, error) {
	lanes := make([][]cursor.Stored, len(m.From.Shards))
	return lanes, m.leader.each("wait for the last changes", func(target int, conn *pgx.Conn) error {
		for source := 0; source < len(sources); {
			lane, err := m.old.Lane(source).Read(ctx, conn)
			if err != nil {
				return err
			}
			if lane.Last.LSN >= sources[source].position {
				lanes[target], source = append(lanes[target], lane), source+1
			} else if err := pg.Sleep(ctx, 2*time.Millisecond); err != nil {
				return err
			}
		}
		return nil
	})
}
