package link

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// successor sets up the reverse link. Its target has the tables and the rows
// already, so it starts with no copy.
type successor struct {
	*link
	sessions []*session // one for each source shard
	lanes    [][]*lane
}

func newSuccessor(spec Spec, h *handover) *successor {
	return &successor{link: newLink(spec, h.successor(), make([]peer, len(spec.From.Shards)))}
}

// claim starts the link afresh on its target, paused so that no node takes it up.
func (r *successor) claim(ctx context.Context) error {
	if err := r.enrolSources(ctx); err != nil {
		return err
	}
	err := onEach(ctx, r.To, "prepare the reverse link", func(conn *pgx.Conn) error {
		if err := discard(ctx, conn, r.Spec, r.ID); err != nil {
			return err
		}
		return pg.Migrate(ctx, conn, reconcile.Component, handoverComponent)
	})
	if err != nil {
		return err
	}
	targets := make([]int, len(r.To.Shards))
	for i := range targets {
		targets[i] = i
	}
	for shard := range r.From.Shards {
		s := newSession(newReader(r.Spec, shard, true), r.link)
		s.adopting = true
		lanes, err := s.claim(ctx, targets, false)
		if err != nil {
			return err
		}
		r.sessions, r.lanes = append(r.sessions, s), append(r.lanes, lanes)
	}
	return nil
}

func (r *successor) close() {
	for i, s := range r.sessions {
		for _, l := range r.lanes[i] {
			l.close(nil)
		}
		if s.beats != nil {
			s.beats.close()
		}
	}
}

// prepare publishes the tables and makes the slots, which can be slow.
func (r *successor) prepare(ctx context.Context) (err error) {
	if err := r.claim(ctx); err != nil {
		return err
	}
	for i, s := range r.sessions {
		if err := s.source.With(ctx, func(conn *pgx.Conn) error { return s.prepareSource(ctx, conn, r.lanes[i]) }); err != nil {
			return err
		}
		if s.beats, err = openHeartbeats(ctx, s.source, r.ID); err != nil {
			return err
		}
		if err := s.judge(ctx, r.lanes[i]); err != nil {
			return err
		}
	}
	return nil
}

// startHere sets the cursors to the present, when both sides are equal. The
// heartbeat that it writes also flushes what the old link applied, and fails if
// that server has crashed since prepare and so may have lost some of it.
func (r *successor) startHere(ctx context.Context) error {
	for i, s := range r.sessions {
		if err := s.rebuild(ctx, r.lanes[i]); err != nil {
			return fmt.Errorf("start the reverse link: %w", err)
		}
	}
	return nil
}

// adopt takes the place of a first copy.
func (l *lane) adopt(ctx context.Context, p *picture, mark landmark) error {
	if err := l.mirror.Adopt(ctx, p.catalog); err != nil {
		return err
	}
	if err := l.takeOver(ctx, p); err != nil {
		return err
	}
	l.record.Stale = nil // the rows are there already
	return l.resumeFrom(ctx, p, mark)
}

// startForked leaves every lane owing a recovery by digest, which first saves
// the rows that it removes or overwrites: those that were never shipped.
func (r *successor) startForked(ctx context.Context) error {
	if err := r.claim(ctx); err != nil {
		return err
	}
	for _, l := range slices.Concat(r.lanes...) {
		if _, err := schema.Install(ctx, l.conn); err != nil {
			return err
		}
		own, err := schema.Describe(ctx, l.conn, r.selection())
		if err != nil {
			return err
		}
		if err := l.mirror.Adopt(ctx, own); err != nil {
			return err
		}
		l.record.Phase, l.record.Recovery, l.record.Forked = phaseReady, "the old source rejoins after a failover", true
		if err := l.save(ctx); err != nil {
			return err
		}
	}
	return nil
}

// join makes the old source follow the new one. The caller holds the handover lock.
func (b bearing) join(ctx context.Context) error {
	h := b.last
	if h.Joined {
		return nil
	}
	follower, known, err := b.inspectFollower(ctx)
	if err != nil {
		return err
	}
	if known {
		err = b.enlist(ctx, follower)
	} else {
		slog.Info("the old source was replaced, so the reverse link starts with a first copy", "to", b.To.Name)
	}
	if err != nil {
		return err
	}
	h.Joined = true
	return h.publish(ctx, b.From)
}

// follower is what the old source knows of a handover.
type follower struct {
	row     handover
	started bool // some shard has the row, so the reverse link may have run
}

// inspectFollower reports false if any shard is another database than the old link read from.
func (b bearing) inspectFollower(ctx context.Context) (f follower, known bool, err error) {
	f.row, known = *b.last, true
	f.row.Leads, f.row.Peers, f.row.Finished, f.row.Joined = false, nil, true, true
	err = onEach(ctx, b.To, "reach the old source", func(conn *pgx.Conn) error {
		identity, err := pg.Identity(ctx, conn)
		if err != nil {
			return err
		}
		known = known && slices.ContainsFunc(b.last.Peers, func(p peer) bool { return sameIdentity(p, peer{Identity: identity}) })
		rows, err := readHandovers(ctx, conn)
		f.started = f.started || slices.ContainsFunc(rows, func(h handover) bool { return h.Family == f.row.Family && h.Generation >= f.row.Generation })
		return err
	})
	for _, shard := range b.From.Shards {
		err = errors.Join(err, shard.With(ctx, func(conn *pgx.Conn) error {
			identity, err := pg.Identity(ctx, conn)
			f.row.Peers = append(f.row.Peers, peer{Identity: identity, Name: shard.Name, Address: shard.Address()})
			return err
		}))
	}
	return f, known, err
}

func (b bearing) enlist(ctx context.Context, f follower) error {
	h := b.last
	if !h.Planned && !f.started {
		if err := b.fenceFollower(ctx, writerPatience); err != nil {
			return err
		}
		reverse := newSuccessor(b.Spec, h)
		err := reverse.startForked(ctx)
		if reverse.close(); err != nil {
			return fmt.Errorf("set the old source to follow: %w", err)
		}
		if err := passed(ctx, "forked"); err != nil {
			return err
		}
	}
	err := onEach(ctx, b.To, "start the reverse link", func(conn *pgx.Conn) error {
		return f.row.write(ctx, conn, "UPDATE waybill.link SET paused = false WHERE id = "+pg.Literal(successorID(h.Retired.ID)))
	})
	if err == nil {
		err = passed(ctx, "started")
	}
	if err != nil {
		return err
	}
	return onEach(ctx, b.To, "drop the old link's slot", func(conn *pgx.Conn) error { return discard(ctx, conn, b.Spec, h.Retired.ID) })
}

// fenceFollower fences every shard that it can, and only ones that the old link read from.
func (b bearing) fenceFollower(ctx context.Context, patience time.Duration) error {
	leader, _ := b.titles()
	var failures []error
	for _, shard := range b.To.Shards {
		err := shard.With(ctx, func(conn *pgx.Conn) error {
			identity, err := pg.Identity(ctx, conn)
			if err != nil {
				return err
			}
			if !slices.ContainsFunc(b.last.Peers, func(p peer) bool { return sameIdentity(p, peer{Identity: identity}) }) {
				return errors.New("it is not the database that the link read from")
			}
			if err := b.last.fence().Install(ctx, conn); err != nil {
				return err
			}
			return b.last.fence().Raise(ctx, conn, leader, patience)
		})
		if err != nil {
			failures = append(failures, fmt.Errorf("fence the old source %s: %w", shard, err))
		}
	}
	return errors.Join(failures...)
}
