package link

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/site"
)

// opStale is a change that could not be routed or completed. Its lane owes the table a reconcile.
const opStale change.Op = 's'

// router sends each change to the target shard that owns its whole key.
type router struct {
	feed     *feed
	plain    bool // neither site has a placement
	routes   map[*change.Relation]route
	known    map[change.OID]schema.Leaf // as they were when the feed began
	conn     *pgx.Conn                  // to the source, once needed
	old, new []change.Value

	fetchedFor change.Txn
	cleared    cleared
}

type route struct {
	unsupplied bool         // the home shard supplies this table
	placed     bool         // the link follows its ranges from shard to shard of the source
	unknown    bool         // it cannot be routed as the stream describes it
	keys       *site.Router // nil if every target shard has the table
}

func newRouter(f *feed, leaves []schema.Leaf) *router {
	r := &router{
		feed: f, routes: map[*change.Relation]route{}, known: map[change.OID]schema.Leaf{},
		plain: f.home && len(f.link.From.Placements)+len(f.link.To.Placements) == 0,
	}
	for _, leaf := range leaves {
		r.known[leaf.OID] = leaf
	}
	return r
}

func (r *router) close() { pg.Close(r.conn) }

// forget follows DDL, which may have given a partition another root.
func (r *router) forget() { clear(r.routes) }

func (r *router) route(ctx context.Context, c change.Change) (err error) {
	if r.plain {
		return r.feed.send(everyLane, c)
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
		r.cleared.doubt(c.Relation.OID)
		return nil
	case way.placed && r.feed.moving:
		return nil
	case way.unknown:
		return r.feed.send(everyLane, change.Change{Op: opStale, Relation: c.Relation})
	case way.keys == nil || c.Op == change.Truncate:
		return r.feed.send(everyLane, c)
	}
	return r.routeRow(ctx, way.keys, c)
}

func (r *router) plan(ctx context.Context, rel *change.Relation) (route, error) {
	leaf, found, err := r.rootOf(ctx, rel.OID)
	if err != nil || !found {
		return route{unknown: true}, err
	}
	if _, supplied := r.feed.supplied(leaf); !supplied {
		return route{unsupplied: true}, nil
	}
	way := route{placed: r.feed.onSource(leaf) != nil}
	placed := r.feed.onTarget(leaf)
	if placed == nil {
		return way, nil
	}
	keys, err := placed.Router(rel)
	if err != nil || !placed.Identifies(rel) {
		r.feed.log.Warn("a table's changes cannot be routed, so it is compared instead; run "+r.feed.spec.Command("check"),
			"table", pg.Name{Schema: rel.Schema, Name: rel.Name}, "error", err)
		way.unknown = true
		return way, nil
	}
	way.keys = keys
	return way, nil
}

func (r *router) connect(ctx context.Context) (err error) {
	if r.conn == nil {
		r.conn, err = r.feed.source.Connect(ctx)
	}
	return err
}

func (r *router) rootOf(ctx context.Context, table change.OID) (leaf schema.Leaf, found bool, err error) {
	if err := r.connect(ctx); err != nil {
		return leaf, false, err
	}
	err = r.conn.QueryRow(ctx, `SELECT c.oid, n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE c.oid = coalesce(pg_partition_root($1::oid), $1::oid)`, table).Scan(&leaf.RootOID, &leaf.Root.Schema, &leaf.Root.Name)
	if errors.Is(err, pgx.ErrNoRows) {
		leaf, found = r.known[table] // dropped since
		return leaf, found, nil
	}
	return leaf, err == nil, err
}

func (r *router) routeRow(ctx context.Context, keys *site.Router, c change.Change) error {
	r.old, r.new = c.Old.Values(r.old), c.New.Values(r.new)
	for i, v := range r.new {
		if v.Kind == change.Unchanged && c.Old != nil && c.Relation.Columns[i].Key {
			r.new[i] = r.old[i]
		}
	}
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
		return fmt.Errorf("%w: %w", err, errRestart)
	case err != nil:
		return fmt.Errorf("route a row of %s.%s: %w", c.Relation.Schema, c.Relation.Name, err)
	case from == to:
		return r.feed.send(to, c)
	}
	if err := r.feed.send(from, change.Change{Op: change.Delete, Relation: c.Relation, Old: c.Old}); err != nil {
		return err
	}
	whole, err := r.fetchUnchanged(ctx, c.Relation)
	if err != nil {
		return err
	}
	if !whole {
		return r.feed.send(to, change.Change{Op: opStale, Relation: c.Relation})
	}
	return r.feed.send(to, change.Change{Op: change.Insert, Relation: c.Relation, New: change.NewTuple(r.new...)})
}

// fetchUnchanged fills in the TOAST values of a row that changes shard. It
// reports false if the source no longer has the version that this transaction wrote.
func (r *router) fetchUnchanged(ctx context.Context, rel *change.Relation) (bool, error) {
	var wanted []int
	var columns []string
	conditions := []string{"xmin::text = $1"}
	arguments, formats := [][]byte{strconv.AppendUint(nil, uint64(r.feed.txn.XID), 10)}, []int16{pgx.TextFormatCode}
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
	if r.feed.txn.Same(r.fetchedFor) {
		return false, nil
	}
	r.fetchedFor = r.feed.txn
	if err := r.connect(ctx); err != nil {
		return false, err
	}
	sql := fmt.Sprintf("SELECT %s FROM ONLY %s WHERE %s",
		pg.Idents(columns), pg.Name{Schema: rel.Schema, Name: rel.Name}.SQL(), strings.Join(conditions, " AND "))
	result := r.conn.PgConn().ExecParams(ctx, sql, arguments, nil, formats, nil).Read()
	if pg.Unavailable(result.Err) || ctx.Err() != nil {
		return false, errors.Join(result.Err, ctx.Err())
	}
	if result.Err != nil || len(result.Rows) != 1 {
		return false, nil // the table has changed since, and a reconcile needs none of this
	}
	for n, i := range wanted {
		if r.new[i] = (change.Value{Kind: change.Text, Data: result.Rows[0][n]}); r.new[i].Data == nil {
			r.new[i].Kind = change.Null
		}
	}
	return true, nil
}
