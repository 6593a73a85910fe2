package link

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// registration is a row of waybill.reader.
type registration struct {
	Link        string     `json:"link"`
	Name        string     `json:"name"`
	Slot        string     `json:"slot"`
	Publication change.OID `json:"publication,string"`
	Targets     []peer     `json:"targets"`
}

func readRegistrations(ctx context.Context, q pg.Querier) ([]registration, error) {
	return pg.Stored[registration](ctx, q, sourceComponent, "SELECT to_jsonb(r) FROM waybill.reader r ORDER BY link")
}

// registeredFor lists a source's readers that ship to the Spec's target, going by addresses alone.
func registeredFor(ctx context.Context, q pg.Querier, spec Spec) ([]registration, error) {
	all, err := readRegistrations(ctx, q)
	return slices.DeleteFunc(all, func(r registration) bool {
		return spec.Name != "" && r.Name != "" && r.Name != spec.Name || !slices.ContainsFunc(r.Targets, func(p peer) bool {
			return slices.ContainsFunc(spec.To.Shards, func(shard pg.Endpoint) bool { return shard.Address() == p.Address })
		})
	}), err
}

func (r *reader) isRegistered(ctx context.Context) bool {
	var found []registration
	err := r.source.With(ctx, func(conn *pgx.Conn) (err error) {
		found, err = registeredFor(ctx, conn, r.spec)
		return err
	})
	return err == nil && len(found) > 0
}

// prepareSource leaves the source with its tables published and a usable slot.
// A slot made here starts later than any cursor, which the trust decision sees.
func (s *session) prepareSource(ctx context.Context, conn *pgx.Conn, lanes []*lane) (err error) {
	entry, err := s.register(ctx, conn, lanes)
	if err != nil {
		return err
	}
	if err := s.placeWhenOpen(ctx, conn, lanes); err != nil {
		return err
	}
	if err := s.fenceSource(ctx); err != nil {
		return err
	}
	if s.events, err = schema.Install(ctx, conn); err != nil {
		return err
	}
	published, err := s.publish(ctx, conn)
	if err != nil {
		return err
	}
	for _, l := range lanes {
		// PostgreSQL 17 brought infinite intervals, which older servers misread in binary.
		if !published.Binary || pg.Major(conn.PgConn()) >= 17 && pg.Major(l.conn.PgConn()) < 17 {
			s.textOnly.Store(true)
		}
	}
	if s.forCommand && s.started.IsZero() {
		if err := s.warnIfUnguarded(ctx, conn); err != nil {
			return err
		}
	}
	if err := s.ensureSlot(ctx, conn, entry); err != nil {
		return err
	}
	s.history, err = capture.ReadHistory(ctx, s.source)
	return err
}

// register returns the session's entry as it was before. Only a new link waits for one that is being dropped.
func (s *session) register(ctx context.Context, conn *pgx.Conn, lanes []*lane) (registration, error) {
	all, err := readRegistrations(ctx, conn)
	if err != nil {
		return registration{}, err
	}
	if i := slices.IndexFunc(all, func(r registration) bool { return r.Link == s.link.ID }); i >= 0 {
		return all[i], s.writeEntry(ctx, conn, lanes, all[i])
	}
	return registration{}, holding(ctx, conn, registryLock, func() error { return s.writeEntry(ctx, conn, lanes, registration{}) })
}

func (s *session) writeEntry(ctx context.Context, conn *pgx.Conn, lanes []*lane, entry registration) error {
	if err := pg.Migrate(ctx, conn, sourceComponent); err != nil {
		return err
	}
	identity, err := pg.Identity(ctx, conn)
	if err != nil {
		return err
	}
	s.origin = pg.Origin(identity)

	targets := make([]peer, len(s.link.To.Shards))
	for i, shard := range s.link.To.Shards {
		targets[i] = peer{Name: shard.Name, Address: shard.Address()}
		if at := slices.IndexFunc(lanes, func(l *lane) bool { return l.index == i }); at >= 0 {
			targets[i].Identity = string(lanes[at].identity)
			if targets[i].Cluster, err = systemIdentifier(ctx, lanes[at].conn); err != nil {
				return err
			}
		} else if at := slices.IndexFunc(entry.Targets, func(p peer) bool { return sameName(p, targets[i]) }); at >= 0 {
			targets[i].Identity, targets[i].Cluster = entry.Targets[at].Identity, entry.Targets[at].Cluster
		}
		s.echoes = append(s.echoes, pg.Origin(targets[i].Identity))
	}
	if err := s.spec.refuseCopiedTarget(entry, targets); err != nil {
		return refusal{err}
	}
	if entry.Name == s.link.Label && slices.Equal(entry.Targets, targets) {
		return nil
	}
	_, err = conn.Exec(ctx, `INSERT INTO waybill.reader (link, name, slot, targets) VALUES ($1, $2, $3, $4)
		ON CONFLICT (link) DO UPDATE SET name = $2, targets = $4`, s.link.ID, s.link.Label, s.slot, asJSON(targets))
	if err == nil && entry.Link == "" {
		err = s.dropOrphans(ctx, conn, lanes[0], targets[lanes[0].index])
	}
	return err
}

func systemIdentifier(ctx context.Context, q pg.Querier) (id string, err error) {
	err = q.QueryRow(ctx, "SELECT system_identifier::text FROM pg_control_system()").Scan(&id)
	if pg.Code(err) == pg.InsufficientPrivilege {
		return "", nil
	}
	return id, err
}

// dropOrphans removes the slots of earlier links to a target that was made anew.
// Nothing would ever read them, and they would fill the source's disk.
func (s *session) dropOrphans(ctx context.Context, conn *pgx.Conn, l *lane, target peer) error {
	earlier, err := registeredFor(ctx, conn, s.spec)
	if err != nil || len(earlier) <= 1 {
		return err
	}
	alive, err := readLinks(ctx, l.conn)
	if err != nil {
		return err
	}
	for _, r := range earlier {
		var active bool
		if err := conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1 AND active)", r.Slot).Scan(&active); err != nil {
			return err
		}
		at := slices.IndexFunc(r.Targets, func(p peer) bool { return sameAddress(p, target) })
		switch {
		case at < 0 || active || slices.ContainsFunc(alive, func(row stored) bool { return row.ID == r.Link }):
		case target.Cluster == "" || r.Targets[at].Cluster != target.Cluster:
			// An address such as localhost means another server on each machine.
			s.log.Warn("an idle slot served another server at the target's address; if that is gone, drop the slot with pg_drop_replication_slot()", "slot", r.Slot)
		default:
			s.log.Info("dropping the slot of an earlier link that its target no longer knows", "slot", r.Slot)
			if err := unregister(ctx, conn, r.Link); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *session) publish(ctx context.Context, conn *pgx.Conn) (schema.Published, error) {
	s.publishing.Lock()
	defer s.publishing.Unlock()
	published, err := schema.Publish(ctx, conn, s.link.publication(), s.link.selection(), s.link.ownTables())
	if renamed, ok := errors.AsType[*schema.RenamedError](err); ok {
		return published, s.followRenamed(ctx, renamed)
	}
	if err == nil && published.Created && s.beats != nil {
		err = capture.ErrPublicationGone
	}
	return published, err
}

// ensureSlot replaces a slot that is dead, or older than the publication:
// decoding reads the catalogs of the past, where that would be missing.
func (s *session) ensureSlot(ctx context.Context, conn *pgx.Conn, entry registration) error {
	var publication change.OID
	if err := conn.QueryRow(ctx, "SELECT oid FROM pg_publication WHERE pubname = $1", s.link.publication()).Scan(&publication); err != nil {
		return fmt.Errorf("read publication %s: %w", s.link.publication(), err)
	}
	slot, err := capture.ReadSlot(ctx, conn, s.slot)
	if err != nil {
		return err
	}
	if slot.Usable && publication == entry.Publication {
		return capture.ReleaseSlot(ctx, conn, s.slot)
	}
	if err := capture.DropSlot(ctx, conn, s.slot); err != nil {
		return err
	}
	if _, err := conn.Exec(ctx, "UPDATE waybill.reader SET publication = $2 WHERE link = $1", s.link.ID, publication); err != nil {
		return err
	}
	return capture.CreateSlot(ctx, conn, s.slot)
}

// warnIfUnguarded matters between commands, when no process enforces max_retained_wal.
func (s *session) warnIfUnguarded(ctx context.Context, conn *pgx.Conn) error {
	var unlimited bool
	err := conn.QueryRow(ctx, "SELECT current_setting('max_slot_wal_keep_size') = '-1'").Scan(&unlimited)
	if unlimited {
		s.log.Warn("max_slot_wal_keep_size is not set on the source: while no node runs, the slot keeps WAL without limit; set it, or when you are done run " +
			s.spec.Command("drop"))
	}
	return err
}

// noteFailure acts on what one lane's failure says about the whole session.
func (s *session) noteFailure(err error) {
	if errors.Is(err, capture.ErrNeedsText) || errors.Is(err, capture.ErrPublicationGone) {
		s.restart(err)
	}
}
