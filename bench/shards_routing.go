package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"strconv"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/site"
)

const (
	routedLanes = 64
	routedK1s   = 1 << 16
	int4OID     = 23

	changesPerBatch = 100_000 // over all lanes
)

// routing varies only the number of ranges, which are dealt to the lanes in turn.
func routing(_ context.Context, e *env) error {
	rel := &change.Relation{Schema: "public", Name: "readings"}
	table := &pg.Table{Name: pg.Name{Schema: rel.Schema, Name: rel.Name}}
	for _, name := range []string{"k1", "k2", "v1"} {
		rel.Columns = append(rel.Columns, change.Column{Name: name, Type: int4OID, TypeMod: -1, Key: name != "v1"})
		table.Columns = append(table.Columns, pg.Column{Name: name, Type: "integer", BareType: "integer", TypeOID: int4OID, BaseOID: int4OID, BaseType: "integer", Listable: true, TypeMod: -1, ArrayOID: 1007, NotNull: true, Binary: true})
		if name != "v1" {
			table.Key = append(table.Key, pg.KeyPart{Column: name, Equals: "="})
		}
	}
	bound, err := apply.Bind(rel, table, "")
	if err != nil {
		return err
	}
	random := rand.New(rand.NewPCG(1, 1))
	number := func(below int) change.Value {
		return change.Value{Kind: change.Binary, Data: binary.BigEndian.AppendUint32(nil, uint32(random.IntN(below)))}
	}
	changes := make([]change.Change, e.scaled(1_000_000))
	for i := range changes {
		changes[i] = change.Change{Op: change.Update, Relation: rel, New: change.NewTuple(number(routedK1s), number(4), number(1000))}
	}

	sizes := []int{routedLanes, 1024, 16384}
	var contenders []contender
	for _, ranges := range sizes {
		router, err := dealtRouter(rel, table.Name, ranges)
		if err != nil {
			return err
		}
		contenders = append(contenders, contender{fmt.Sprint(ranges, " ranges"), func() (sample, error) {
			runtime.GC()
			return timed(func() error { return routeAndFold(router, bound, changes) })
		}})
	}
	figures, err := e.hold(contest{contenders: contenders})
	for i := 1; i < len(figures); i++ {
		cost := func(f figure) float64 { return float64(f.elapsed.Nanoseconds()) / float64(len(changes)) }
		logarithmic := math.Round(100*math.Log(float64(sizes[i]))/math.Log(routedLanes)) / 100
		e.atMost(fmt.Sprintf("%s %.0f ns a change, %s %.0f ns", figures[0].name, cost(figures[0]), figures[i].name, cost(figures[i])),
			cost(figures[i])/cost(figures[0]), "x", logarithmic)
	}
	return err
}

func dealtRouter(rel *change.Relation, table pg.Name, ranges int) (*site.Router, error) {
	s := site.Site{Placements: []site.Placement{{Name: "p", Tables: []pg.Name{table}, Range: []site.RangeColumn{{Name: "k1"}, {Name: "k2", Descending: true}}}}}
	for lane := range routedLanes {
		s.Shards = append(s.Shards, pg.Endpoint{Name: strconv.Itoa(lane)})
	}
	p := &site.Placed{Name: "p", Ranges: make([]site.Range, ranges), Key: keyspace.Key{Parts: []keyspace.Part{
		{Column: "k1", Type: keyspace.Integer}, {Column: "k2", Type: keyspace.Integer, Descending: true},
	}}}
	for i := range p.Ranges {
		if p.Ranges[i].Shard = s.Shards[i%routedLanes].Name; i == 0 {
			continue
		}
		start, err := p.Key.Parse(fmt.Sprintf("[%d, 1]", i*routedK1s/ranges))
		if err != nil {
			return nil, err
		}
		p.Ranges[i-1].End, p.Ranges[i].Start = start, start
	}
	m, err := s.Bind(new(site.Map).With(p))
	if err != nil {
		return nil, err
	}
	return m.Placed(table).Router(rel)
}

func routeAndFold(router *site.Router, table *apply.Table, changes []change.Change) error {
	var batches [routedLanes]*apply.Batch
	var values []change.Value
	for i, c := range changes {
		for lane := 0; i%changesPerBatch == 0 && lane < routedLanes; lane++ {
			batches[lane] = apply.NewBatch()
		}
		values = c.New.Values(values)
		lane, err := router.Route(values)
		if err != nil {
			return err
		}
		batches[lane].Add(table, c)
	}
	return nil
}
