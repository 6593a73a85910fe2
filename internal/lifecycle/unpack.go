package lifecycle

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/bits"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/archive"
	"waybill/internal/lifecycle/cold"
	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
	"waybill/internal/rows"
)

var unpackedTable = pg.Name{Schema: "pg_temp", Name: "waybill_unpacked"}

// rowNumber is the column that counts a file's rows from 0.
const rowNumber = "waybill_n"

// unpacked is a file's rows in a session's temporary table, with the names and types that its table has today.
type unpacked struct {
	conn    *pgx.Conn
	table   *partition.Table
	rows    rows.Query  // has all of the table's columns, and rowNumber
	columns []pg.Column // those that the file, or the table's history, has values for
	reading
}

// unpack lends a file's rows to use, on a shard's control session. Of an archive's file, subject can choose some.
func (s *session) unpack(ctx context.Context, sh *shard, on shelf, f file, subject *string, use func(unpacked) error) (err error) {
	name := s.tableOf(f)
	u := unpacked{conn: sh.control, table: sh.tables[name]}
	if u.table == nil && !f.vague {
		return &pg.UserError{
			What: fmt.Sprintf("%s has no table %s, which %s is from", sh.Name, name, on.path(f.Key)),
			Next: "create it there, list it in the group, and try again",
		}
	}
	if _, err := u.conn.Exec(ctx, "DROP TABLE IF EXISTS "+unpackedTable.SQL()); err != nil {
		return err
	}
	var values, types map[string]string
	if on.archived() {
		values, types, err = unpackArchived(ctx, u.conn, *on.archive, f, subject)
	} else {
		err = cold.With(ctx, on.store, f.Key, func(opened *cold.File) (err error) {
			types = opened.Types()
			values, err = opened.Unpack(ctx, u.conn, unpackedTable)
			return err
		})
	}
	if err == nil && u.table == nil {
		err = errors.New("it could not be read a moment ago; try again")
	}
	if err == nil {
		u.reading = s.read(u.table, types, f.origin())
		for _, c := range u.guessed {
			s.warn(guess(name, c))
		}
		u.shape(values, s.histories[name])
		err = use(u)
	}
	const invalidText = "22P02"
	if pg.Code(err) == invalidText && len(s.histories[name].Enums) > 0 {
		err = &pg.UserError{
			What: "a value does not fit its type", Err: err,
			Next: "if it is a label that was renamed, rename it back, run the group once, and rename it again",
		}
	}
	if err != nil {
		return fmt.Errorf("%s: %w", on.path(f.Key), err)
	}
	_, err = u.conn.Exec(ctx, "DROP TABLE "+unpackedTable.SQL())
	return err
}

func (u *unpacked) shape(values map[string]string, history partition.History) {
	plain, all := []string{"n AS " + rowNumber}, []string{rowNumber}
	for _, c := range u.table.Columns {
		tracked, name := history.Column(c.Name), pg.Ident(c.Name)
		stored, found := u.stored[c.Name]
		value := u.labels[c.Name].SQL(values[stored], pg.Literal)
		cast := "::" + c.BaseType
		if !found && c.TypeOID == c.BaseOID {
			cast = "::" + c.Type
		}
		if c.CheckedInput { // it stays text until the load, which confines the checks that reading it runs
			cast = ""
		}
		cast += u.table.Collations[c.Name].Clause()
		if !found && tracked.Older != nil {
			value = pg.Literal(*tracked.Older) + "::text"
		}
		if found || tracked.Name != "" && !tracked.Unknown { // the others take their defaults
			u.columns = append(u.columns, c)
		}
		plain = append(plain, cmp.Or(value, "NULL::text")+cast+" AS "+name)
		if !found && tracked.Expression != "" {
			name = "(" + tracked.Expression + ")" + cast + " AS " + name
		}
		all = append(all, name)
	}
	u.rows = rows.Query{View: rows.All, From: fmt.Sprintf("(SELECT %s FROM (SELECT %s FROM %s) typed) %s",
		strings.Join(all, ", "), strings.Join(plain, ", "), unpackedTable.SQL(), pg.Ident(u.table.Name.Name))}
}

var errEnough = errors.New("read far enough")

func unpackArchived(ctx context.Context, conn *pgx.Conn, a archive.Archive, f file, subject *string) (values, types map[string]string, err error) {
	part, _ := archive.PartOf(f.Key)
	values, types = map[string]string{}, map[string]string{}
	err = a.Read(ctx, part, func(record *archive.Record) error { // a file's records all have the same columns
		for name, value := range record.Columns() {
			types[name] = value.Type
		}
		return errEnough
	})
	if err != nil && !errors.Is(err, errEnough) {
		return nil, nil, err
	}
	definitions, names := []string{"n int8"}, slices.Sorted(maps.Keys(types))
	for i, name := range names {
		values[name] = fmt.Sprint("c", i)
		definitions = append(definitions, values[name]+" text")
	}
	if _, err := conn.Exec(ctx, "CREATE TABLE "+unpackedTable.SQL()+" ("+strings.Join(definitions, ", ")+")"); err != nil {
		return nil, nil, err
	}
	return values, types, pg.CopyValues(ctx, conn, unpackedTable, func(yield func([][]byte) error) error {
		var n uint64
		return a.Read(ctx, part, func(record *archive.Record) error {
			if n++; subject != nil && record.Measure != *subject {
				return nil
			}
			row, err := record.Row(names)
			if err != nil {
				return err
			}
			return yield(append([][]byte{binary.BigEndian.AppendUint64(nil, n-1)}, row...))
		})
	})
}

// rowSet is some of a file's rows, by number. It takes a bit for each row of the file.
type rowSet []uint64

func (s rowSet) has(n int64) bool { return n/64 < int64(len(s)) && s[n/64]&(1<<(n%64)) != 0 }

func (s rowSet) count() (n int64) {
	for _, word := range s {
		n += int64(bits.OnesCount64(word))
	}
	return n
}

// selectRows runs a query for row numbers.
func selectRows(ctx context.Context, q pg.Querier, sql string) (set rowSet, err error) {
	var n int64
	rows, _ := q.Query(ctx, sql) // ForEachRow reports the error
	_, err = pgx.ForEachRow(rows, []any{&n}, func() error {
		for int64(len(set)) <= n/64 {
			set = append(set, 0)
		}
		set[n/64] |= 1 << (n % 64)
		return nil
	})
	return set, err
}

// pipe adds the result of a query on one session to a table on another.
func pipe(ctx context.Context, from *pgx.Conn, query string, to *pgx.Conn, table pg.Name) error {
	const binaryFormat = 1
	return pg.CopyValues(ctx, to, table, func(yield func([][]byte) error) (err error) {
		result := from.PgConn().ExecParams(ctx, query, nil, nil, nil, []int16{binaryFormat})
		for err == nil && result.NextRow() {
			err = yield(result.Values())
		}
		_, readErr := result.Close()
		return cmp.Or(err, readErr)
	})
}
