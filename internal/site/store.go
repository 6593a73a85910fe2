package site

import (
	"context"
	_ "embed" // the schema
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/task"
)

//go:embed schema.sql
var schemaSQL string

// Component is the shard map's share of the waybill schema.
var Component = pg.Component{Name: "site", Steps: []string{schemaSQL, seatStep + "\n;" + guardStep}, Drop: `
DROP FUNCTION IF EXISTS waybill.reject_reference CASCADE;
DROP FUNCTION waybill.reject_unowned CASCADE;
DROP FUNCTION waybill.gained_since, waybill.assert_owner, waybill.shard_for, waybill.range_for, waybill.hash_part, waybill.encode_part;
DROP TABLE waybill.barriers, waybill.ranges, waybill.placements, waybill.shard_map`}

// ErrNoMap reports that no map is stored yet, or that it lacks a placement of the file.
var ErrNoMap = errors.New("no shard map is stored yet")

// Install stores the first map on every shard if there is none, and gives new
// shards and new placements theirs. It reads the keys' types through types,
// because a link's target has no tables yet. Once every shard that answers has
// the map it changes nothing but what Depose does, and a shard that is down does not fail it.
func (s Site) Install(ctx context.Context, types pg.Querier) (*Map, error) {
	if len(s.Placements) == 0 {
		return &Map{}, nil
	}
	if err := s.Depose(ctx); err != nil {
		return nil, err
	}
	if m, everywhere, err := s.load(ctx); everywhere || err != nil && !errors.Is(err, ErrNoMap) {
		return m, err
	}
	editor, err := s.Edit(ctx)
	if err != nil {
		return nil, err
	}
	defer editor.Close()
	return editor.install(ctx, types)
}

// Load returns the newest map among the shards that can be reached.
func (s Site) Load(ctx context.Context) (*Map, error) {
	if len(s.Placements) == 0 {
		return &Map{}, nil
	}
	m, _, err := s.load(ctx)
	return m, err
}

// load also reports whether every shard that answered has a map.
func (s Site) load(ctx context.Context) (m *Map, everywhere bool, err error) {
	copies, members := make([]*Map, len(s.Shards)), make([][]member, len(s.Shards))
	errs := task.Each(s.Shards, func(i int, shard pg.Endpoint) error {
		return shard.With(ctx, func(conn *pgx.Conn) (err error) {
			if copies[i], err = readCopy(ctx, conn, shard.Name); err != nil {
				return err
			}
			members[i], err = readMembers(ctx, conn)
			return err
		})
	})
	everywhere = true
	for i, err := range errs {
		if err != nil && !pg.Unavailable(err) {
			return nil, false, err
		}
		everywhere = everywhere && (err != nil || copies[i].version > 0)
	}
	m = newest(copies)
	if unreachable := errors.Join(errs...); m.version == 0 && unreachable != nil {
		return nil, false, unreachable // the shard that is down might have one
	}
	m, err = s.bind(m, slices.Concat(members...))
	return m, everywhere && err == nil, err
}

func newest(copies []*Map) *Map {
	best := &Map{}
	for _, m := range copies {
		if m != nil && m.version > best.version {
			best = m
		}
	}
	return best
}

// ReadMap returns one shard's copy of the map, in the caller's snapshot.
func ReadMap(ctx context.Context, q pg.Querier, s Site) (*Map, error) {
	if len(s.Placements) == 0 {
		return &Map{}, nil
	}
	m, err := readCopy(ctx, q, "")
	if err != nil {
		return nil, err
	}
	members, err := readMembers(ctx, q)
	if err != nil {
		return nil, err
	}
	if m, err = s.bind(m, members); err != nil {
		return nil, err
	}
	return m.In(ctx, q)
}

// readCopy returns the stored map, or an empty one. Unless shard is "", the database must be that shard.
func readCopy(ctx context.Context, q pg.Querier, shard string) (*Map, error) {
	if version, err := pg.Version(ctx, q, Component); err != nil || version == 0 {
		return &Map{}, err
	}
	var name string
	var data []byte
	err := q.QueryRow(ctx, "SELECT shard, document FROM waybill.shard_map").Scan(&name, &data)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return &Map{}, nil
	case err != nil:
		return nil, fmt.Errorf("read the shard map: %w", err)
	case shard != "" && name != shard:
		return nil, &pg.UserError{
			What:  "the file's shard " + shard + " is another shard",
			Cause: "its database stores a map in which it is " + name,
			Next:  "give each shard the name and the database that it had when the map was stored",
		}
	}
	return ParseMap(data)
}

// Bind joins a stored map to the file, and refuses it if they disagree.
func (s Site) Bind(stored *Map) (*Map, error) { return s.bind(stored, nil) }

func (s Site) bind(stored *Map, members []member) (*Map, error) {
	m := &Map{version: stored.version}
	for _, p := range stored.placements {
		m.placements = append(m.placements, &Placed{Name: p.Name, Key: p.storedKey(), Ranges: p.Ranges, shards: s.ShardNames()})
	}
	if err := s.validateKeys(); err != nil {
		return nil, err
	}
	for _, p := range s.Placements {
		placed := m.Named(p.Name)
		if placed == nil {
			return nil, fmt.Errorf("placement %s of site %s: %w", p.Name, s.Name, ErrNoMap)
		}
		placed.listed, placed.keys = p.Tables, p.Keys
		if !sameKey(p.key(), placed.Key) && !sameKey(p.key(), placed.following(members).Key) {
			cause := fmt.Sprintf("the file has %s, and the stored map has %s", p.key(), placed.Key)
			return nil, s.refuse(p, cause, "restore the file; to change a key, replicate to a new site")
		}
		for _, r := range placed.Ranges {
			if s.Index(r.Shard) < 0 {
				cause := fmt.Sprintf("range %s belongs to shard %s, which the file does not list", placed.Key.FormatInterval(r.Interval), r.Shard)
				return nil, s.refuse(p, cause, "add the shard to the file, and restart Waybill")
			}
		}
	}
	return m.following(members), nil
}

func sameKey(a, b keyspace.Key) bool {
	return a.Hashed == b.Hashed && slices.EqualFunc(a.Parts, b.Parts, func(x, y keyspace.Part) bool {
		return x.Column == y.Column && x.Descending == y.Descending
	})
}

// Store replaces a shard's copy of the map in the caller's transaction, unless that copy is as new.
func Store(ctx context.Context, tx pgx.Tx, shard string, m *Map) error {
	data, err := m.MarshalJSON()
	if err != nil {
		return err
	}
	tag, err := tx.Exec(ctx, `INSERT INTO waybill.shard_map AS old VALUES ($1, $2, $3) ON CONFLICT (only_row)
		DO UPDATE SET version = excluded.version, document = excluded.document WHERE old.version < excluded.version`, shard, m.version, data)
	if err == nil && tag.RowsAffected() > 0 {
		_, err = tx.Exec(ctx, layOutSQL)
	}
	if err != nil {
		return fmt.Errorf("store the shard map on %s: %w", shard, err)
	}
	return nil
}

const layOutSQL = `
DELETE FROM waybill.placements; DELETE FROM waybill.ranges;
INSERT INTO waybill.placements
SELECT p ->> 'name', (p -> 'key' -> 'hashed')::bool,
  ARRAY(SELECT part ->> 'type' FROM jsonb_array_elements(p -> 'key' -> 'parts') part),
  ARRAY(SELECT part ? 'descending' FROM jsonb_array_elements(p -> 'key' -> 'parts') part)
FROM waybill.shard_map, jsonb_array_elements(document -> 'placements') p;
INSERT INTO waybill.ranges
SELECT p ->> 'name', decode(r ->> 'start', 'hex'), r ->> 'shard', (r -> 'epoch')::int8, r @> '{"move": {"phase": "fenced"}}'
FROM waybill.shard_map, jsonb_array_elements(document -> 'placements') p, jsonb_array_elements(p -> 'ranges') r`
