package capture

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/trust"
)

// ReadHistory asks a source which cluster it is, and how its log came to be.
func ReadHistory(ctx context.Context, source pg.Endpoint) (trust.History, error) {
	conn, err := connect(ctx, source, func(*pgconn.Notice) {})
	if err != nil {
		return trust.History{}, err
	}
	defer hangUp(conn)
	history, err := readHistory(ctx, conn)
	if err != nil {
		return trust.History{}, fmt.Errorf("identify %s: %w", source, err)
	}
	return history, nil
}

func readHistory(ctx context.Context, conn *pgconn.PgConn) (history trust.History, err error) {
	replies, err := pg.Exchange(ctx, conn, "IDENTIFY_SYSTEM", "SELECT oid FROM pg_database WHERE datname = current_database()")
	if err == nil {
		err = cmp.Or(replies[0].Err, replies[1].Err)
	}
	if err != nil {
		return history, err
	}
	system, database := replies[0].Results[0].Rows[0], replies[1].Results[0].Rows[0]
	history.Cluster = string(system[0]) + "/" + string(database[0])
	if history.Timeline, err = strconv.ParseInt(string(system[1]), 10, 64); err != nil {
		return history, err
	}
	if history.End, err = change.ParseLSN(string(system[2])); err != nil || history.Timeline == 1 {
		return history, err
	}
	file, err := firstRow(ctx, conn, fmt.Sprintf("TIMELINE_HISTORY %d", history.Timeline))
	if pg.Code(err) == "58P01" {
		return history, nil // with no history file, no earlier timeline counts as an ancestor
	}
	if err != nil {
		return history, err
	}
	history.Ancestors, err = parseTimelines(string(file[1]))
	return history, err
}

func firstRow(ctx context.Context, conn *pgconn.PgConn, command string) ([][]byte, error) {
	results, err := conn.Exec(ctx, command).ReadAll()
	if err != nil {
		return nil, err
	}
	if len(results) == 0 || len(results[0].Rows) == 0 {
		return nil, fmt.Errorf("%s returned nothing", command)
	}
	return results[0].Rows[0], nil
}

// parseTimelines reads a history file: a timeline, where it ended, and a reason on each line.
func parseTimelines(file string) (map[int64]change.LSN, error) {
	ends := map[int64]change.LSN{}
	for line := range strings.Lines(file) {
		words := strings.Fields(line)
		if len(words) < 2 || strings.HasPrefix(words[0], "#") {
			continue
		}
		timeline, err := strconv.ParseInt(words[0], 10, 64)
		if err != nil {
			return nil, err
		}
		if ends[timeline], err = change.ParseLSN(words[1]); err != nil {
			return nil, err
		}
	}
	return ends, nil
}
