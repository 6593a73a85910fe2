package reconcile

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/rows"
)

// Selection is some columns of some rows, as one connection sees them. It serves
// callers that must copy or digest within transactions of their own.
type Selection struct {
	Conn    *pgx.Conn
	Rows    rows.Query
	Columns []pg.Column
}

// Destination is a table that takes a copy, in the transaction that Conn has open.
type Destination struct {
	Conn   *pgx.Conn
	Via    pg.Confinement
	Binary bool                 // every column has the same binary form on both sides
	OnRows func(rows int) error // if set, is told of rows as they pass, and may wait
}

// CopyTo inserts the rows, and returns their number. After an error, s.Conn may be closed.
func (s Selection) CopyTo(ctx context.Context, to Destination) (int64, error) {
	return to.Via.CopyFrom(ctx, to.Conn.PgConn(), s.Columns, copyOptions(to.Binary), func(copyIn string) (int64, error) {
		return relay(ctx, s.Conn.PgConn(), to.Conn.PgConn(), s.copyOutSQL(to.Binary), copyIn, to.OnRows)
	})
}

func (s Selection) copyOutSQL(binary bool) string {
	return "COPY (SELECT " + pg.Idents(columnNames(s.Columns)) + " FROM " + s.Rows.SQL() + ") TO STDOUT" + copyOptions(binary)
}

func copyOptions(binary bool) string {
	if binary {
		return " (FORMAT binary)"
	}
	return ""
}

// Digest digests the rows. The order of the columns does not matter.
func (s Selection) Digest(ctx context.Context) (Digest, error) {
	digest, _, err := s.DigestPart(ctx, rows.All)
	return digest, err
}

// DigestPart digests the rows that are in part, and counts the others in the same scan.
func (s Selection) DigestPart(ctx context.Context, part rows.View) (digest Digest, others int64, err error) {
	var count, sum []byte
	var all int64
	sql := fmt.Sprintf("SELECT count(*) FILTER (WHERE %s)::text, sum(%s) FILTER (WHERE %[1]s)::text, count(*) FROM %[3]s",
		part.Where(), s.rowHash(), s.Rows.SQL())
	if err := s.Conn.QueryRow(ctx, sql).Scan(&count, &sum, &all); err != nil {
		return Digest{}, 0, err
	}
	digest = parseDigest(count, sum)
	return digest, all - digest.Rows, nil
}

// Within reports whether other has every one of the rows, at least as often. It holds a hash of each in memory.
func (s Selection) Within(ctx context.Context, other Selection) (within bool, err error) {
	var hashes []int64
	if err := s.Conn.QueryRow(ctx, "SELECT array_agg("+s.rowHash()+") FROM "+s.Rows.SQL()).Scan(&hashes); err != nil {
		return false, err
	}
	lacking := "SELECT unnest($1::int8[]) EXCEPT ALL SELECT " + other.rowHash() + " FROM " + other.Rows.SQL()
	err = other.Conn.QueryRow(ctx, "SELECT NOT EXISTS ("+lacking+")", hashes).Scan(&within)
	return within, err
}

func (s Selection) rowHash() string {
	columns := slices.Clone(s.Columns)
	sortByName(columns)
	return hasherFor(s.Conn).row(columns)
}
