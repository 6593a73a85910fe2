// Package sequence carries the positions of sequences, which no stream holds.
//
// Invariant: a sequence moves back only if it cycles, or the caller asks for exact positions.
package sequence

import (
	"context"
	_ "embed"
	"fmt"
	"math/big"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema"
)

// Position is how far a sequence has come.
type Position struct {
	Name      pg.Name `json:"name"`
	Last      int64   `json:"last"`
	Called    bool    `json:"called"` // Last has been handed out; otherwise it comes next
	Increment int64   `json:"increment"`
	Cycle     bool    `json:"cycle"`

	oid      uint32
	min, max int64
	settable bool      // not if it is an extension's, and closed to the role
	extreme  string    // a query for the furthest value in its owning column, or ""
	served   []pg.Name // the tables that use it
}

// Behind is a sequence that would hand out a value which the source has used.
type Behind struct {
	Name   pg.Name
	Detail string
}

//go:embed sequences.sql
var sequencesSQL string

// perStatement keeps a transaction's locks well within the server's lock table.
const perStatement = 200

// before reports whether s has yet to reach other.
func (s Position) before(other Position) bool {
	if s.Last == other.Last {
		return !s.Called && other.Called
	}
	return s.Last < other.Last == (other.Increment > 0)
}

// Read reads every sequence but those that serve only unselected
// tables or an omitted column. Sequences ignore snapshots, so the positions are the present ones.
func Read(ctx context.Context, q pg.Querier, sel schema.Selection) ([]Position, error) {
	return readSequences(ctx, q, func(name pg.Name, owner string, tables []string) bool {
		if sel.Ignore.Covers(pg.Ignore{Kind: pg.KindSequence, Pattern: name.String()}) {
			return false
		}
		return owner == "" || servesAny(tables, func(table, root pg.Name) bool {
			return sel.Includes(table, root) && sel.Rules.Covering(root.Schema, root.Name).Carries(owner)
		})
	})
}

// ReadUsed reads the sequences that selected tables own or call, and that have given out a value.
func ReadUsed(ctx context.Context, conn *pgx.Conn, sel schema.Selection) ([]Position, error) {
	found, err := readSequences(ctx, conn, func(_ pg.Name, _ string, tables []string) bool { return servesAny(tables, sel.Includes) })
	return slices.DeleteFunc(found, func(s Position) bool { return !s.Called }), err
}

// servesAny takes the tables as sequences.sql lists them.
func servesAny(tables []string, test func(name, root pg.Name) bool) bool {
	for t := range slices.Chunk(tables, 4) {
		if test(pg.Name{Schema: t[0], Name: t[1]}, pg.Name{Schema: t[2], Name: t[3]}) {
			return true
		}
	}
	return false
}

func readSequences(ctx context.Context, q pg.Querier, keep func(name pg.Name, owner string, tables []string) bool) ([]Position, error) {
	rows, _ := q.Query(ctx, strings.ReplaceAll(sequencesSQL, "{{user_schemas}}", pg.UserSchemas), pg.Once) // ForEachRow reports the error
	var sequences []Position
	var s Position
	var owner string // the column that owns it, if any
	var tables []string
	_, err := pgx.ForEachRow(rows, []any{&s.oid, &s.Name.Schema, &s.Name.Name, &s.Increment, &s.min, &s.max, &s.Cycle, &owner, &s.settable, &tables, &s.extreme}, func() error {
		if keep(s.Name, owner, tables) {
			s.served = nil
			for t := range slices.Chunk(tables, 4) {
				s.served = append(s.served, pg.Name{Schema: t[0], Name: t[1]})
			}
			sequences = append(sequences, s)
		}
		return nil
	})
	for chunk := range slices.Chunk(sequences, perStatement) {
		if err == nil {
			err = readPositions(ctx, pg.ConnOf(q), chunk)
		}
	}
	if pg.Missing(err) {
		err = fmt.Errorf("%w: %w", schema.ErrChanged, err)
	}
	if err != nil {
		return nil, fmt.Errorf("read sequences: %w", err)
	}
	return sequences, nil
}

// readPositions is part of a switchover's pause, so it takes one round trip.
func readPositions(ctx context.Context, conn *pgx.Conn, sequences []Position) error {
	queries := make([]string, len(sequences))
	for i, s := range sequences { // a UNION of them all would take longer to plan
		queries[i] = "SELECT concat_ws(' ', last_value, is_called) FROM " + s.Name.SQL()
	}
	answers, err := pg.ReadAtOnce(ctx, conn, "read sequences", queries)
	if err != nil {
		return err
	}
	for i, answer := range answers {
		if answer.Tag.RowsAffected() != 1 { // a table has taken the name
			return schema.ErrChanged
		}
		if _, err := fmt.Sscan(answer.Value, &sequences[i].Last, &sequences[i].Called); err != nil {
			return err
		}
	}
	return nil
}

// readNamesakes reads those of the given sequences that conn's database has.
func readNamesakes(ctx context.Context, conn *pgx.Conn, sequences []Position) (map[pg.Name]Position, error) {
	if len(sequences) == 0 {
		return map[pg.Name]Position{}, nil
	}
	wanted := sequencesByName(sequences)
	found, err := readSequences(ctx, conn, func(name pg.Name, _ string, _ []string) bool {
		_, ok := wanted[name]
		return ok
	})
	return sequencesByName(found), err
}

func sequencesByName(sequences []Position) map[pg.Name]Position {
	byName := make(map[pg.Name]Position, len(sequences))
	for _, s := range sequences {
		byName[s.Name] = s
	}
	return byName
}

// Set gives sequences the positions read elsewhere. Unless exact, only
// one that cycles may move back. It passes over a sequence that is missing or
// whose bounds exclude the position, as happens until the DDL for that arrives.
func Set(ctx context.Context, conn *pgx.Conn, sequences []Position, exact bool) error {
	present, err := readNamesakes(ctx, conn, sequences)
	if err != nil {
		return err
	}
	return setPositions(ctx, conn, slices.DeleteFunc(slices.Clone(sequences), func(s Position) bool {
		now, exists := present[s.Name]
		return !exists || !now.settable || s.Last < now.min || s.Last > now.max || !now.before(s) && (!s.before(now) || !exact && !s.Cycle)
	}))
}

func setPositions(ctx context.Context, conn *pgx.Conn, sequences []Position) error {
	for chunk := range slices.Chunk(sequences, perStatement) {
		calls := make([]string, len(chunk))
		for i, s := range chunk {
			calls[i] = fmt.Sprintf("setval(%s, '%d', %t)", pg.Literal(s.Name.SQL()), s.Last, s.Called)
		}
		if _, err := conn.Exec(ctx, "SELECT "+strings.Join(calls, ", ")); err != nil {
			return fmt.Errorf("set sequences: %w", err)
		}
	}
	return nil
}

// Advance moves each sequence margin past the furthest value seen, in
// it or in its owning column, by whole increments. Where its bounds leave less
// room than that, it takes half of the room, so that it can still be used.
func Advance(ctx context.Context, conn *pgx.Conn, sel schema.Selection, margin int64) error {
	sequences, err := Read(ctx, conn, sel)
	if err != nil {
		return err
	}
	var served []pg.Name
	for _, s := range sequences {
		served = append(served, s.served...)
	}
	if err := pg.Prime(ctx, conn, served...); err != nil {
		return err
	}
	sequences = slices.DeleteFunc(sequences, func(s Position) bool { return !s.settable })
	for i, s := range sequences {
		seen := s.Last
		if s.extreme != "" {
			err := conn.QueryRow(ctx, fmt.Sprintf("SELECT coalesce((%s), '%d'::int8)", s.extreme, s.Last), pgx.QueryExecModeExec).Scan(&seen)
			if err != nil {
				return fmt.Errorf("find the furthest value from sequence %s: %w", s.Name, err)
			}
		}
		sequences[i].Last, sequences[i].Called = s.advanced(seen, margin), true
	}
	return setPositions(ctx, conn, sequences)
}

func (s Position) advanced(seen, margin int64) int64 {
	limit := s.max
	if s.Increment < 0 {
		limit = s.min
	}
	// In increments from Last, rounded up or down. The distances can exceed an int64.
	last, increment := big.NewInt(s.Last), big.NewInt(s.Increment)
	steps := func(from *big.Int, to int64, up bool) *big.Int {
		n, remainder := new(big.Int).QuoRem(new(big.Int).Sub(big.NewInt(to), from), increment, new(big.Int))
		if up && remainder.Sign() == increment.Sign() {
			n.Add(n, big.NewInt(1))
		}
		return n
	}
	used, most := steps(last, seen, true), steps(last, limit, false)
	if used.Sign() < 0 {
		used.SetInt64(0)
	}
	if used.Cmp(most) >= 0 {
		return limit
	}
	n := steps(new(big.Int), margin*int64(increment.Sign()), true)
	if room := most.Sub(most, used); n.Cmp(room) >= 0 {
		n.Rsh(room, 1)
	}
	return n.Add(n, used).Mul(n, increment).Add(n, last).Int64()
}

// Surviving leaves out those that were dropped or renamed after they were read from q's database.
func Surviving(ctx context.Context, q pg.Querier, sequences []Position) ([]Position, error) {
	rows, _ := q.Query(ctx, `SELECT c.oid, n.nspname, c.relname FROM pg_sequence s
		JOIN pg_class c ON c.oid = s.seqrelid JOIN pg_namespace n ON n.oid = c.relnamespace`) // ForEachRow reports the error
	names := map[uint32]pg.Name{}
	var s Position
	_, err := pgx.ForEachRow(rows, []any{&s.oid, &s.Name.Schema, &s.Name.Name}, func() error {
		names[s.oid] = s.Name
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list sequences: %w", err)
	}
	return slices.DeleteFunc(slices.Clone(sequences), func(s Position) bool { return names[s.oid] != s.Name }), nil
}

// FindBehind lists the source's sequences that conn's database lacks, or has at an earlier position.
func FindBehind(ctx context.Context, conn *pgx.Conn, source []Position) ([]Behind, error) {
	present, err := readNamesakes(ctx, conn, source)
	if err != nil {
		return nil, err
	}
	var behind []Behind
	for _, s := range source {
		switch now, exists := present[s.Name]; {
		case !exists:
			behind = append(behind, Behind{s.Name, "it is missing"})
		case now.before(s) && !s.Cycle:
			behind = append(behind, Behind{s.Name, fmt.Sprintf("it is at %s, and the source's at %s", now.position(), s.position())})
		}
	}
	return behind, nil
}

func (s Position) position() string {
	if s.Called {
		return fmt.Sprint(s.Last)
	}
	return fmt.Sprintf("%d (not yet used)", s.Last)
}
