package reader

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/rows"
	"waybill/internal/schema"
	"waybill/internal/site"
)

// router sends each change to the target shard that owns its whole key. It belongs to the stream's goroutine.
type router struct {
	source     *source.Shard
	out        *lane.Fanout
	lanes      []*lane.Handle
	unsupplied *verify.Unsupplied
	plain      bool // neither site has a placement

	routes   map[*change.Relation]route
	known    map[change.OID]schema.Leaf // as they were when the feed began
	conn     *pgx.Conn                  // to the source, once needed
	old, new []change.Value

	fetchedFor change.Txn

	rulings  map[*change.Relation]*ruling
	prepared map[string]string // the names of the statements on conn that evaluate rules
}

type route struct {
	unsupplied bool         // the home shard supplies this table
	placed     bool         // the link follows its ranges from shard to shard of the source
	unknown    bool         // it cannot be routed as the stream describes it
	keys       *site.Router // nil if every target shard has the table
}

func newRouter(s *source.Shard, out *lane.Fanout, lanes []*lane.Lane, unsupplied *verify.Unsupplied) *router {
	r := &router{
		source: s, out: out, unsupplied: unsupplied, plain: s.Layout.Plain(),
		routes: map[*change.Relation]route{}, known: map[change.OID]schema.Leaf{},
		rulings: map[*change.Relation]*ruling{}, prepared: map[string]string{},
	}
	for _, l := range lanes {
		r.lanes = append(r.lanes, l.Handle)
	}
	for _, leaf := range lanes[0].Leaves() {
		r.known[leaf.OID] = leaf
	}
	return r
}

func (r *router) close() { pg.Close(r.conn) }

// forget follows DDL, which may have given a partition another root.
func (r *router) forget() {
	clear(r.routes)
	clear(r.rulings)
}

// route takes one of txn's changes. moving says that txn is a range move's copy or clean-up.
func (r *router) route(ctx context.Context, txn change.Txn, c change.Change, moving bool) (err error) {
	if r.source.Layout.HasRules() {
		if c, err = r.narrow(ctx, txn, c); err != nil || c.Op == 0 {
			return err
		}
	}
	if r.plain {
		return r.out.Send(ctx, txn, lane.EveryShard, c)
	}
	way, ok := r.routes[c.Relation]
	if !ok {
		if way, err = r.plan(ctx, c.Relation); err != nil {
			return err
		}
		r.routes[c.Relation] = way
	}
	switch {
	case way.unsupplied:
		r.unsupplied.Changed(c.Relation.OID)
		return nil
	case way.placed && moving:
		return nil
	case way.unknown, c.Op == lane.OpStale:
		return r.out.Send(ctx, txn, lane.EveryShard, change.Change{Op: lane.OpStale, Relation: c.Relation})
	case way.keys == nil || c.Op == change.Truncate:
		return r.out.Send(ctx, txn, lane.EveryShard, c)
	}
	return r.routeRow(ctx, txn, way.keys, c)
}

func (r *router) plan(ctx context.Context, rel *change.Relation) (route, error) {
	leaf, found, err := r.rootOf(ctx, rel.OID)
	if err != nil || !found {
		return route{unknown: true}, err
	}
	layout := r.source.Layout
	if layout.Supplied(leaf) == nil {
		return route{unsupplied: true}, nil
	}
	way := route{placed: layout.OnSource(leaf) != nil}
	placed := layout.OnTarget(leaf)
	if placed == nil {
		return way, nil
	}
	way.keys, err = placed.Router(rel)
	if err != nil || !rows.Identifies(placed.Key, rel) {
		r.source.Log.Warn("a table's changes cannot be routed, so it is compared instead; run "+r.source.Link.Command("check"),
			"table", pg.Name{Schema: rel.Schema, Name: rel.Name}, "error", err)
		way.unknown = true
	}
	return way, nil
}

func (r *router) connect(ctx context.Context) (err error) {
	if r.conn == nil {
		r.conn, err = r.source.Endpoint.Connect(ctx)
	}
	return err
}

func (r *router) rootOf(ctx context.Context, table change.OID) (leaf schema.Leaf, found bool, err error) {
	if err := r.connect(ctx); err != nil {
		return leaf, false, err
	}
	leaf.OID = table
	err = r.conn.QueryRow(ctx, `SELECT c.oid, n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE c.oid = coalesce(pg_partition_root($1::oid), $1::oid)`, table).Scan(&leaf.RootOID, &leaf.Root.Schema, &leaf.Root.Name)
	if errors.Is(err, pgx.ErrNoRows) {
		leaf, found = r.known[table] // dropped since
		return leaf, found, nil
	}
	return leaf, err == nil, err
}

// decode puts a change's rows in r.old and r.new, with the TOAST values that the old row has.
func (r *router) decode(c change.Change) {
	r.old, r.new = c.Old.Values(r.old), c.New.Values(r.new)
	for i, v := range r.new {
		if v.Kind == change.Unchanged && c.Old != nil && c.Relation.Columns[i].Key {
			r.new[i] = r.old[i]
		}
	}
}

func (r *router) routeRow(ctx context.Context, txn change.Txn, keys *site.Router, c change.Change) error {
	r.decode(c)
	first, last := r.old, r.new
	if c.Old == nil {
		first = last
	}
	from, err := keys.Route(first)
	to := from
	if err == nil && c.Old != nil && c.New != nil {
		to, err = keys.Route(last)
	}
	switch {
	case errors.Is(err, site.ErrMoving):
		return fmt.Errorf("%w: %w", err, state.ErrRestart)
	case err != nil:
		return fmt.Errorf("route a row of %s.%s: %w", c.Relation.Schema, c.Relation.Name, err)
	case from == to:
		return r.out.Send(ctx, txn, to, c)
	}
	if err := r.out.Send(ctx, txn, from, change.Change{Op: change.Delete, Relation: c.Relation, Old: c.Old}); err != nil {
		return err
	}
	whole, err := r.fetchUnchanged(ctx, txn, c.Relation)
	if err != nil {
		return err
	}
	if !whole {
		return r.out.Send(ctx, txn, to, change.Change{Op: lane.OpStale, Relation: c.Relation})
	}
	return r.out.Send(ctx, txn, to, change.Change{Op: change.Insert, Relation: c.Relation, New: change.NewTuple(r.new...)})
}

// fetchUnchanged fills in the TOAST values of a row that changes shard. It
// reports false if the source no longer has the version that this transaction wrote.
func (r *router) fetchUnchanged(ctx context.Context, txn change.Txn, rel *change.Relation) (bool, error) {
	var wanted []int
	var columns []string
	conditions := []string{"xmin::text = $1"}
	arguments, formats := [][]byte{strconv.AppendUint(nil, uint64(txn.XID), 10)}, []int16{pgx.TextFormatCode}
	for i, v := range r.new {
		switch column := rel.Columns[i]; {
		case v.Kind == change.Unchanged:
			wanted, columns = append(wanted, i), append(columns, column.Name)
		case column.Key:
			arguments, formats = append(arguments, v.Data), append(formats, pgx.TextFormatCode)
			if v.Kind == change.Binary {
				formats[len(formats)-1] = pgx.BinaryFormatCode
			}
			conditions = append(conditions, fmt.Sprintf("%s = $%d", pg.Ident(column.Name), len(arguments)))
		}
	}
	if len(wanted) == 0 {
		return true, nil
	}
	// One that moves many rows could pass a key from row to row, and a reconcile is quicker for it anyway.
	if txn.Same(r.fetchedFor) {
		return false, nil
	}
	r.fetchedFor = txn
	if err := r.connect(ctx); err != nil {
		return false, err
	}
	table := pg.Name{Schema: rel.Schema, Name: rel.Name}
	sql := fmt.Sprintf("SELECT %s FROM ONLY %s WHERE %s", pg.Idents(columns), table.SQL(), strings.Join(conditions, " AND "))
	result := &pgconn.Result{Err: pg.Prime(ctx, r.conn, table)}
	if result.Err == nil {
		result = r.conn.PgConn().ExecParams(ctx, sql, arguments, nil, formats, nil).Read()
	}
	if pg.Unavailable(result.Err) || ctx.Err() != nil {
		return false, errors.Join(result.Err, ctx.Err())
	}
	if result.Err != nil || len(result.Rows) != 1 {
		return false, nil // the table has changed since, and a reconcile needs none of this
	}
	for n, i := range wanted {
		r.new[i] = change.Value{Kind: change.Text, Data: result.Rows[0][n]}
		if r.new[i].Data == nil {
			r.new[i].Kind = change.Null
		}
	}
	return true, nil
}
