package reshard

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/site"
	"waybill/internal/task"
)

const (
	// samplePages is about how much of each table a measurement reads: 16 MiB. A smaller table is read whole.
	samplePages = 2048

	rowOverhead = 28 // a row's header and its pointer
)

// weight is the rows that one sampled key stands for. Their bytes are those of live values,
// since a table's file does not shrink when a range leaves.
type weight struct {
	at          keyspace.Position
	rows, bytes float64
}

// weights is sorted by position.
type weights []weight

func (w weights) within(in keyspace.Interval) weights {
	find := func(at keyspace.Position) int {
		i, _ := slices.BinarySearchFunc(w, at, func(w weight, at keyspace.Position) int { return cmp.Compare(w.at, at) })
		return i
	}
	if in.End == "" {
		return w[find(in.Start):]
	}
	return w[find(in.Start):find(in.End)]
}

func (w weights) sum() (total weight) {
	for _, each := range w {
		total.rows, total.bytes = total.rows+each.rows, total.bytes+each.bytes
	}
	return total
}

// weigh samples the rows that each shard owns in a placement. It returns each shard's failure too.
func weigh(ctx context.Context, s site.Site, p *site.Placed) (weights, []error) {
	byShard := make([]weights, len(s.Shards))
	failures := task.Each(s.Shards, func(i int, shard pg.Endpoint) error {
		owned := p.Keys(func(r site.Range) bool { return r.Shard == shard.Name })
		return shard.With(ctx, func(conn *pgx.Conn) error {
			tables, err := pg.LoadTables(ctx, conn, p.Tables...)
			for _, t := range tables {
				if err := pg.RequireSafeReads(ctx, conn, t); err != nil {
					return err
				}
				found, err := sample(ctx, conn, t, p.For(t.Name).Key, owned)
				if err != nil {
					return fmt.Errorf("measure %s on %s: %w", t.Name, shard.Name, err)
				}
				byShard[i] = append(byShard[i], found...)
			}
			return err
		})
	})
	all := slices.Concat(byShard...)
	slices.SortFunc(all, func(a, b weight) int { return cmp.Compare(a.at, b.at) })
	return all, failures
}

func sample(ctx context.Context, conn *pgx.Conn, t *pg.Table, key keyspace.Key, owned keyspace.Set) (found weights, err error) {
	size := []string{strconv.Itoa(rowOverhead)}
	for _, column := range t.Stored() {
		size = append(size, "coalesce(pg_column_size("+pg.Ident(column)+"), 0)::int8")
	}
	err = pg.WithShortLocks(ctx, conn, "measure "+t.Name.String(), func(tx pgx.Tx) error {
		var pages float64
		err := tx.QueryRow(ctx, `SELECT sum(pg_relation_size(coalesce(relid, $1::oid)))::float8 / current_setting('block_size')::int
			FROM (SELECT) one LEFT JOIN pg_partition_tree($1::oid) ON true`, t.OID).Scan(&pages)
		if err != nil {
			return err
		}
		share, columns := min(1, samplePages/max(pages, 1)), pg.Idents(key.Columns())
		sql := fmt.Sprintf("%s SELECT count(*), sum(%s), %s FROM %s TABLESAMPLE SYSTEM (%g) REPEATABLE (0) WHERE %s GROUP BY %[3]s",
			t.PrimeSQL(), strings.Join(size, " + "), columns, t.Name.SQL(), 100*share, key.Predicate(owned, ""))
		results, err := conn.PgConn().Exec(ctx, sql).ReadAll()
		if err != nil {
			return err
		}
		found, err = parseSample(results[len(results)-1].Rows, key, share)
		return err
	})
	return found, err
}

func parseSample(rows [][][]byte, key keyspace.Key, share float64) (weights, error) {
	found, encoder := make(weights, len(rows)), key.Encoder()
	values := make([]keyspace.Value, len(key.Parts))
	for n, row := range rows {
		for i, text := range row[2:] {
			values[i] = keyspace.Value{Format: keyspace.Text, Data: text}
			if text == nil {
				values[i].Format = keyspace.Null
			}
		}
		position, err := encoder.Encode(values)
		count, errCount := strconv.ParseFloat(string(row[0]), 64)
		bytes, errBytes := strconv.ParseFloat(string(row[1]), 64)
		if err := cmp.Or(err, errCount, errBytes); err != nil {
			return nil, err
		}
		found[n] = weight{keyspace.Position(position), count / share, bytes / share}
	}
	return found, nil
}

// Measure is List with the size of each range, but for those on a shard that cannot be reached.
func Measure(ctx context.Context, s site.Site) (Listing, error) {
	m, err := s.Load(ctx)
	if err != nil {
		return Listing{}, err
	}
	listing := describe(s, m)
	for i, p := range m.Placements() {
		sampled, failures := weigh(ctx, s, p)
		for j, r := range p.Ranges {
			switch err := failures[s.Index(r.Shard)]; {
			case err == nil:
				size, status := sampled.within(r.Interval).sum(), &listing.Placements[i].Ranges[j]
				status.Rows, status.Bytes = new(whole(size.rows)), new(whole(size.bytes))
			case !pg.Unavailable(err) && pg.Code(err) != pg.InsufficientPrivilege:
				return listing, err
			}
		}
	}
	return listing, nil
}

func whole(estimate float64) int64 { return int64(math.Round(estimate)) }
