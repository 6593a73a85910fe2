package lane

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/cursor"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// A lane that waits for other source shards to send its DDL reads no further. So it would never hear that the
// migration was rolled back, or that the shards ran two in opposite orders. It looks at its source's catalog instead.

// lookAheadEvery is the least time between two such looks, and before the first.
const lookAheadEvery = 2 * time.Second

// lookAhead is one wait's attempts to find that it is in vain.
type lookAhead struct {
	due time.Time

	// These are nil between two attempts.
	catalog *schema.Catalog
	clocks  []time.Time // each source shard's, just after the catalog was read
	heard   bool        // every other lane has shipped up to its clock, or waits as well
	allWait bool
}

// step follows each fruitless try of the DDL. If the wait cannot end by itself, the lane recovers, and the error is a restart.
func (a *lookAhead) step(ctx context.Context, l *Lane) (err error) {
	switch {
	case a.heard: // and the try since has read the other lanes' mirrors
		catalog, deadlocked := a.catalog, a.allWait
		*a = lookAhead{due: a.due}
		if !l.Mirror.Knows(catalog) && deadlocked || !l.Mirror.WouldWait(catalog) {
			return l.withdraw(ctx, catalog)
		}
	case a.catalog != nil:
		err = a.listen(ctx, l)
	case time.Now().After(a.due):
		began := time.Now()
		if err = a.look(ctx, l.Source.Link, l.Source.Endpoint); err != nil {
			a.catalog = nil
		}
		a.due = time.Now().Add(max(lookAheadEvery, 10*time.Since(began)))
	}
	if pg.Unavailable(err) || errors.Is(err, schema.ErrChanged) {
		return nil // doubt means wait
	}
	return err
}

func (a *lookAhead) look(ctx context.Context, link *state.Link, source pg.Endpoint) error {
	err := source.With(ctx, func(conn *pgx.Conn) error {
		return pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(pgx.Tx) (err error) {
			a.catalog, err = schema.Describe(ctx, conn, link.Selection())
			return err
		})
	})
	if err != nil {
		return err
	}
	a.clocks = make([]time.Time, len(link.From.Shards))
	return errors.Join(state.Glance(ctx, link.From.Shards, func(ctx context.Context, i int, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT clock_timestamp()").Scan(&a.clocks[i])
	})...)
}

func (a *lookAhead) listen(ctx context.Context, l *Lane) error {
	a.allWait = true
	for peer, clock := range a.clocks {
		key := l.Source.Link.Lane(peer)
		if peer == l.Source.Index || awaitsSchema(ctx, l.Conn, key) {
			continue
		}
		stored, err := key.Read(ctx, l.Conn)
		if err != nil || stored.Last.Time.Before(clock) {
			return err
		}
		a.allWait = false
	}
	a.heard = true
	return nil
}

// withdraw takes the schema from a catalog. The recovery that brings the rows there is stored in the same transaction.
func (l *Lane) withdraw(ctx context.Context, catalog *schema.Catalog) error {
	reason := "shard " + l.Source.Endpoint.Name + " has changed its schema again since the change that it waited with"
	l.Note(cursor.ShareChanged(reason))
	if _, err := l.Alter(ctx, func() (schema.Effects, error) { return l.Mirror.Withdraw(ctx, catalog) }); err != nil {
		return err
	}
	return fmt.Errorf("%s: %w", reason, state.ErrRestart)
}

// Converge is the mirror's. If the other source shards have no DDL on its way, it also removes what
// this one has added and dropped again without them, which holds up no row but would stay for ever.
func (l *Lane) Converge(ctx context.Context, catalog *schema.Catalog) (schema.Effects, error) {
	if len(l.Source.Link.Keys) > 1 && l.Mirror.HasUnsharedDrops() && l.peersAreFollowed(ctx) {
		return l.Mirror.Withdraw(ctx, catalog)
	}
	return l.Mirror.Converge(ctx, catalog)
}

func (l *Lane) peersAreFollowed(ctx context.Context) bool {
	link := l.Source.Link
	fingerprints := make([]string, len(link.Keys))
	failures := state.Glance(ctx, link.From.Shards, func(ctx context.Context, i int, conn *pgx.Conn) (err error) {
		fingerprints[i], err = schema.Fingerprint(ctx, conn)
		return err
	})
	for peer, fingerprint := range fingerprints {
		stored, err := link.Lane(peer).Read(ctx, l.Conn)
		if peer != l.Source.Index && (failures[peer] != nil || err != nil || stored.Fingerprint != fingerprint) {
			return false
		}
	}
	return true
}

// nameShards puts a mirror's reason to wait, which knows shards only by their keys, into the user's words.
func (l *Lane) nameShards(waiting string) string {
	if !strings.Contains(waiting, "the same change from") {
		return waiting
	}
	for _, peer := range l.Source.Link.Sources {
		waiting = strings.ReplaceAll(waiting, peer.Key, peer.Name)
	}
	return fmt.Sprintf("a migration has run on shard %s: %s; complete it, or roll it back", l.Source.Endpoint.Name, waiting)
}
