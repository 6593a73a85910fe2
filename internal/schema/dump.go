package schema

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/localpg"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

const (
	dumpLockWait = time.Second // pg_dump holds its earlier locks while it waits for the next
	dumpPatience = 5 * time.Minute

	// dumpSettings override what the database or the role has set, and pg_dump itself does not.
	dumpSettings = " -c statement_timeout=0 -c idle_session_timeout=0 -c idle_in_transaction_session_timeout=0" +
		" -c TimeZone=UTC -c lc_monetary=C -c bytea_output=hex -c standard_conforming_strings=on -c jit=off"
)

// FindDump picks the pg_dump of the source's version, or else the oldest that is newer, and a pg_restore for its output.
func FindDump(ctx context.Context, sourceMajor int) (dump, restore localpg.Install, err error) {
	dump, err = findTool(ctx, "pg_dump", sourceMajor)
	if err == nil {
		restore, err = findTool(ctx, "pg_restore", dump.Major)
	}
	return dump, restore, err
}

func findTool(ctx context.Context, program string, major int) (localpg.Install, error) {
	cause := "none is on PATH or in the usual install folders"
	for _, install := range localpg.Find(ctx, program) {
		if install.Major >= major {
			return install, nil
		}
		cause = fmt.Sprintf("the newest one found is version %d, in %s", install.Major, install.Bin)
	}
	return localpg.Install{}, &pg.UserError{
		What:  fmt.Sprintf("cannot find a %s for PostgreSQL %d", program, major),
		Cause: cause,
		Next:  fmt.Sprintf("install postgresql-client-%d, or name its folder in %s", major, localpg.SearchVariable),
	}
}

// Dump runs pg_dump in an exported snapshot, or on the present state if
// snapshotID is "". An error may be ErrChanged.
func Dump(ctx context.Context, source pg.Endpoint, snapshotID string, sel Selection) (*Script, error) {
	var major int
	arguments := []string{"--format=custom", "--compress=0", "--schema-only", "--section=pre-data", "--exclude-schema=waybill",
		"--no-privileges", "--no-comments", "--no-security-labels", "--no-publications", "--no-subscriptions", "--no-password",
		fmt.Sprintf("--lock-wait-timeout=%d", dumpLockWait.Milliseconds())}
	if snapshotID != "" {
		arguments = append(arguments, "--snapshot="+snapshotID)
	}
	err := source.Briefly(ctx, func(conn *pgx.Conn) error {
		major = pg.Major(conn.PgConn())
		excluded, err := unreadableExclusions(ctx, conn, sel)
		arguments = append(append(arguments, excluded...), "--encoding="+conn.PgConn().ParameterStatus("client_encoding"))
		return err
	})
	if err != nil {
		return nil, err
	}
	dump, restore, err := FindDump(ctx, major)
	if err != nil {
		return nil, err
	}
	archive, err := runDump(ctx, dump, source, arguments)
	if err != nil {
		return nil, err
	}
	// The archive's format is pg_dump's own affair, and pg_restore turns it into SQL. Only that way are dependencies listed.
	command := exec.CommandContext(ctx, restore.Path("pg_restore"), "--verbose", "--no-owner", "--no-tablespaces", "--file=-")
	command.Stdin = bytes.NewReader(archive)
	sql, err := command.Output()
	if err != nil {
		return nil, &pg.UserError{What: "cannot read the schema of " + source.String(), Cause: "pg_restore failed: " + err.Error(), Err: err,
			Next: fmt.Sprintf("install postgresql-client-%d again", restore.Major)}
	}
	return plan.ParseScript(string(sql))
}

// unreadableExclusions keeps pg_dump from failing to lock a table that is not
// selected. Mirror.Create leaves out the other unselected ones.
func unreadableExclusions(ctx context.Context, conn *pgx.Conn, sel Selection) ([]string, error) {
	if sel.All() {
		return nil, nil
	}
	rows, _ := conn.Query(ctx, `SELECT n.nspname, c.relname, rn.nspname, r.relname
		FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		JOIN pg_class r ON r.oid = coalesce(pg_partition_root(c.oid), c.oid) JOIN pg_namespace rn ON rn.oid = r.relnamespace
		WHERE c.relkind IN ('r', 'p') AND NOT (has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE'))
		AND `+pg.UserSchemas) // ForEachRow reports the error
	var arguments []string
	var name, root pg.Name
	_, err := pgx.ForEachRow(rows, []any{&name.Schema, &name.Name, &root.Schema, &root.Name}, func() error {
		if !sel.Includes(name, root) {
			arguments = append(arguments, "--exclude-table="+name.SQL())
		}
		return nil
	})
	return arguments, err
}

func runDump(ctx context.Context, install localpg.Install, source pg.Endpoint, arguments []string) ([]byte, error) {
	deadline := time.Now().Add(dumpPatience)
	for attempt := 0; ; attempt++ {
		command := exec.CommandContext(ctx, install.Path("pg_dump"), arguments...)
		command.Env = append(os.Environ(), "LC_ALL=C", "PGOPTIONS="+dumpSettings)
		var stderr bytes.Buffer
		command.Stderr = &stderr
		started := time.Now()
		archive, err := source.RunTool(ctx, command)
		if err == nil {
			return archive, nil
		}
		if ctx.Err() != nil {
			return nil, fmt.Errorf("run pg_dump: %w", context.Cause(ctx))
		}
		if pg.Unavailable(err) {
			return nil, fmt.Errorf("run pg_dump: %w", err)
		}
		cause, _, _ := strings.Cut(stderr.String(), "\n")
		// pg_dump prints no SQLSTATE, and the server's message may be in any language.
		timedOut := strings.Contains(stderr.String(), "LOCK TABLE") && time.Since(started) >= dumpLockWait && !strings.Contains(cause, "permission denied")
		if strings.Contains(cause, "cache lookup failed") || strings.Contains(cause, "could not open relation") ||
			strings.Contains(cause, "query failed") && strings.Contains(cause, "does not exist") && !strings.Contains(cause, "snapshot") {
			return nil, fmt.Errorf("%w: %s", ErrChanged, cause)
		}
		if !timedOut || time.Now().After(deadline) {
			return nil, &pg.UserError{What: "cannot read the schema of " + source.String(), Cause: cause, Err: err,
				Next: "run waybill check to list missing rights, and let any session that holds an exclusive lock end"}
		}
		slog.Info("waiting for a lock to read the schema", "source", source.String())
		if err := pg.Sleep(ctx, pg.Backoff(attempt, pg.LockTimeout, 3*time.Second)); err != nil {
			return nil, fmt.Errorf("waiting for a lock to read the schema: %w", err)
		}
	}
}
