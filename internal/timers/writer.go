package timers

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/job"
	"waybill/internal/pg"
	"waybill/internal/site"
	"waybill/internal/task"
)

// A file names the site that a topic began on. A handover of a link moves it, and the sites themselves say where it is.

const (
	// lookPatience bounds the wait for a site that may be gone.
	lookPatience = 3 * time.Second

	// lookEvery is how often a node looks for a failover that the old side has not heard of.
	lookEvery = 3 * time.Second
)

var (
	errStandby = fmt.Errorf("its site has only a standby of it, which a link keeps; %w", job.ErrStandBy)
	errFenced  = fmt.Errorf("a handover has fenced its site; %w", job.ErrStandBy)
	errMoved   = errors.New("it has moved to another site")
)

// sighting is what a site's home says of a topic.
type sighting struct {
	outbox
	err error
}

// AtWriter returns the spec with the site that has the topic now, as far as the sites that answer know.
func (s Spec) AtWriter(ctx context.Context) Spec {
	if len(s.Linked) == 0 {
		return s
	}
	ctx, cancel := context.WithTimeout(ctx, lookPatience)
	defer cancel()
	sites := slices.Concat([]site.Site{s.Site}, s.Linked)
	seen := make([]sighting, len(sites))
	errs := task.Each(sites, func(i int, at site.Site) error {
		return at.Home().Briefly(ctx, func(conn *pgx.Conn) (err error) {
			seen[i].outbox, err = findOutbox(ctx, conn, s.Name)
			return err
		})
	})
	for i, err := range errs {
		seen[i].err = err
	}
	at := chooseWriter(seen)
	s.Site = sites[at]
	s.Linked = slices.Delete(sites, at, at+1)
	return s
}

// chooseWriter picks the latest generation, and within that the side that is no standby. In doubt it picks the first.
func chooseWriter(seen []sighting) (best int) {
	own := seen[0]
	for i, other := range seen {
		switch leader := seen[best]; {
		case other.err != nil, own.err == nil && other.id != own.id:
		case leader.err != nil:
			if other.generation > 0 { // or else it may be another topic of that name
				best = i
			}
		case other.generation > leader.generation,
			other.generation == leader.generation && leader.standbyFor != "" && other.standbyFor == "":
			best = i
		}
	}
	return best
}

// hasMoved reports that another site than the spec's has the topic.
func (s Spec) hasMoved(ctx context.Context) bool {
	return len(s.Linked) > 0 && s.AtWriter(ctx).Site.Name != s.Site.Name
}

// writesSQL says whether the topic with the number $1 is a standby, and whether a link's fence has closed the outbox.
const writesSQL = "(SELECT standby_for IS NOT NULL FROM waybill.topic WHERE number = $1), " + pg.OutboxFencedSQL

func refuseUnlessWriter(standby, fenced bool) error {
	switch {
	case standby:
		return errStandby
	case fenced:
		return errFenced
	}
	return nil
}

// requireWriter fails unless this side is the one that delivers.
func (o outbox) requireWriter(ctx context.Context, q pg.Querier) error {
	var standby, fenced bool
	if err := q.QueryRow(ctx, "SELECT "+writesSQL, o.number).Scan(&standby, &fenced); err != nil {
		return err
	}
	return refuseUnlessWriter(standby, fenced)
}
