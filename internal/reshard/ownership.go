package reshard

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/job"
	"waybill/internal/pg"
)

// ownerPatience outlasts the sessions of a mover that was killed, and the silence of one that is frozen.
const ownerPatience = job.Silence + 2*time.Second

// nodeOwner is how a node calls itself when it finishes a move.
const nodeOwner = "a node"

// ownership is the sole right to work on one move: a lease on each shard. The move writes through the
// sessions that hold the leases, or through guarded ones, so a mover that has been replaced writes nothing.
type ownership struct {
	job     job.Job
	name    string               // nodeOwner, or "" for a command
	ousts   bool                 // it takes the move from a node, and does not wait for that to finish
	conns   map[string]*pgx.Conn // by shard, as leases is
	leases  map[string]*job.Lease
	watches []func() // each stops a watch over the locks on one shard
}

func newOwnership(move int32) *ownership {
	return &ownership{job: job.Job{Name: fmt.Sprint("move ", move)}, conns: map[string]*pgx.Conn{}, leases: map[string]*job.Lease{}}
}

// connect returns the session that holds a shard's lease, or is to.
func (o *ownership) connect(ctx context.Context, shard pg.Endpoint) (*pgx.Conn, error) {
	if conn := o.conns[shard.Name]; conn != nil {
		return conn, nil
	}
	conn, err := shard.Connect(ctx)
	if err != nil {
		return nil, err
	}
	o.conns[shard.Name] = conn
	_, err = conn.Exec(ctx, "SET lock_timeout = '1s'")
	return conn, err
}

func (o *ownership) watchLocks(ctx context.Context, shard pg.Endpoint) {
	o.watches = append(o.watches, shard.WatchLocks(ctx))
}

// acquire takes the leases that it lacks, in an order that no two movers disagree on.
func (o *ownership) acquire(ctx context.Context, moving string, shards ...pg.Endpoint) error {
	byName := func(a, b pg.Endpoint) int { return cmp.Compare(a.Name, b.Name) }
	for _, shard := range slices.SortedFunc(slices.Values(shards), byName) {
		if o.leases[shard.Name] != nil {
			continue
		}
		conn, err := o.connect(ctx, shard)
		if err != nil {
			return err
		}
		if err := pg.Migrate(ctx, conn); err != nil {
			return err
		}
		began := time.Now()
		lease, err := job.Claim{Job: o.job, Shard: shard, Owner: o.name}.Await(ctx, conn, func(bool) error {
			holder, err := o.job.Status(ctx, conn)
			switch byNode := holder.Owner == nodeOwner && o.name != nodeOwner; {
			case err != nil:
				return err
			case byNode && o.ousts:
				return o.job.EvictOwner(ctx, conn)
			case byNode:
				began = time.Now()
			}
			if time.Since(began) < ownerPatience {
				return nil
			}
			return &pg.UserError{What: "another process is moving " + moving, Next: "let it finish, or stop it and run this again"}
		})
		if err != nil {
			return err
		}
		o.leases[shard.Name] = lease
	}
	return nil
}

// enlist is a site.Enlist.
func (o *ownership) enlist(ctx context.Context, shard string, conn *pgx.Conn) error {
	if lease := o.leases[shard]; lease != nil {
		return lease.Enlist(ctx, conn)
	}
	return nil // the range is where it should be, so nothing moves
}

// replaced reports that another process has taken the move over.
func (o *ownership) replaced(ctx context.Context) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(o.leases)), func(l *job.Lease) bool { return job.Lost(l.Check(ctx)) })
}

func (o *ownership) release(ctx context.Context) {
	for shard, conn := range o.conns {
		if lease := o.leases[shard]; lease != nil {
			_ = o.job.Forget(ctx, conn) // the next mover's epoch comes from the clock, so a row that stays only takes room
			lease.Release(job.Stopped, "")
		}
		pg.Close(conn)
	}
	for _, stop := range o.watches {
		stop()
	}
}
