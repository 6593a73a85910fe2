package schema

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/task"
)

// Create makes what the target lacks of the source's tables, types, functions
// and views. Objects that it has already are used as they are, unless a table
// holds rows. After a crash it can be called again, with a newer snapshot's schema.
func (m *Mirror) Create(ctx context.Context, script *Script, catalog *Catalog) error {
	var entries []entry
	_, err := m.transact(ctx, func(r *run) error {
		r.firstCopy = true
		existing, err := r.useExisting(catalog.objects)
		entries = r.choose(script.entries, existing)
		return err
	})
	for chunk := range slices.Chunk(entries, m.budget) {
		if err == nil {
			_, err = m.transact(ctx, func(r *run) error { return r.restore(chunk) })
		}
	}
	if err != nil {
		return err
	}
	_, err = m.rounds(ctx, func(r *run) error {
		r.firstCopy, r.phase, r.early, r.headChanged = true, Created, true, true
		r.adoptAll(r.survey(), func(goal, actual *object) *object { return adopted(goal, actual, !goal.is(kindView)) })
		return nil
	})
	return err
}

// useExisting starts from a catalog, and returns those of its objects that the target has.
// It records only the users' own as applied: the rest are what an earlier Create got to.
func (r *run) useExisting(catalog *objects) (map[key]bool, error) {
	resumed, theirs := r.phase == Empty && r.revision != 0, r.applied.byAddress()
	r.restart(catalog, Empty)
	actual := r.survey().byAddress()
	existing := map[key]bool{}
	var tables []pg.Name
	for k, o := range catalog.byKey {
		address := catalog.address(o)
		if actual[address] == nil || !r.belongs(o, maxNeeds) {
			continue
		}
		if existing[k] = true; o.is(kindTable) && !o.has("partition_key") {
			tables = append(tables, catalog.name(o))
		}
		if !resumed || theirs[address] != nil {
			r.record(r.asItIs(o, actual[address]))
		}
	}
	return existing, r.refuseRows(tables)
}

func (r *run) restart(catalog *objects, phase Phase) {
	for k := range r.applied.byKey {
		r.touch(k)
	}
	r.applied, r.phase, r.released, r.headChanged = newObjects(), phase, false, true
	r.absorbCatalog(catalog)
}

var pristinePublic = []attr{{grantPrefix + "public", "USAGE"}, {"owner", "pg_database_owner"}}

// asItIs records an existing object so that nothing is done to it but holding
// it back. Schema public is always there, and counts only if someone has changed it.
func (r *run) asItIs(wanted, actual *object) *object {
	o := r.withoutStrangers(wanted)
	if r.phase == Empty && actual.is(kindSchema) && actual.name == "public" && slices.Equal(actual.with("comment", "").attrs, pristinePublic) {
		return adopted(o, actual, false)
	}
	o = o.with("enabled", actual.get("enabled")).with("force_row_security", actual.get("force_row_security"))
	if r.phase == Empty || len(r.m.options.Sources) > 1 {
		o = o.with("contents", "") // this source's rows are still to come
	}
	return o
}

func (r *run) refuseRows(tables []pg.Name) error {
	var filled []string
	for _, table := range tables {
		row, err := r.value("SELECT true FROM ONLY " + table.SQL() + " LIMIT 1")
		if err != nil {
			return &pg.UserError{What: "cannot tell whether the target's table " + table.String() + " is empty", Err: err,
				Next: "connect as its owner, or drop it"}
		}
		if row != "" {
			filled = append(filled, table.String())
		}
	}
	if slices.Sort(filled); len(filled) > 0 {
		return &pg.UserError{
			What:  "the target already holds rows that Waybill did not put there",
			Cause: "they are in " + strings.Join(filled, ", "),
			Next:  "empty or drop those tables, or leave them out with --exclude-table; nothing was overwritten",
		}
	}
	return nil
}

// choose leaves out of pg_dump's entries what exists, what is not selected, and what depends on that.
func (r *run) choose(entries []entry, existing map[key]bool) []entry {
	present, unselected := map[int]bool{}, map[int]bool{}
	var chosen []entry
	for _, e := range entries {
		o := r.wanted.get(e.key)
		finishes := slices.Contains([]string{"DEFAULT", "SEQUENCE OWNED BY", "TABLE ATTACH"}, e.class)
		switch {
		case existing[e.key]:
			present[e.id] = true
		case slices.Contains([]string{"ENCODING", "STDSTRINGS", "SEARCHPATH", "DATABASE", "DATABASE PROPERTIES", "USER MAPPING"}, e.class),
			o == nil && e.class == "SERVER", // Waybill's own
			o != nil && !r.belongs(o, maxNeeds),
			slices.ContainsFunc(e.needs, func(id int) bool { return unselected[id] || finishes && present[id] }):
			unselected[e.id] = true
		case e.sql != "":
			chosen = append(chosen, e)
		}
	}
	return chosen
}

// restore runs pg_dump's statements. For one that fails, solve tries its own, and names what is wrong.
func (r *run) restore(entries []entry) error {
	for _, e := range entries {
		if err := r.exec(e.sql); err != nil {
			slog.Debug("the target refused a statement from pg_dump", "class", e.class, "error", err)
		}
	}
	return r.fatal
}

// adoptAll records every wanted object that the target has, and that is not recorded yet.
func (r *run) adoptAll(target *objects, as func(wanted, actual *object) *object) {
	actual := target.byAddress()
	var found []*object
	for k, o := range r.wanted.byKey {
		if a := actual[r.wanted.address(o)]; a != nil && r.applied.get(k) == nil && r.belongs(o, maxNeeds) {
			found = append(found, as(r.withoutStrangers(o), a))
		}
	}
	for _, o := range found {
		r.record(o)
	}
	r.review()
}

// Adopt starts from a target that has the catalog's schema already, from the
// home shard or from having been the source. Whatever it lacks is created.
func (m *Mirror) Adopt(ctx context.Context, catalog *Catalog) error {
	_, err := m.rounds(ctx, func(r *run) error {
		r.firstCopy, m.queue = true, nil
		r.restart(catalog.objects, Complete)
		r.adoptAll(r.survey(), r.asItIs)
		return saveQueue(ctx, m.conn, m.options.Link, m.options.Source, nil)
	})
	return err
}

// Finish follows the copy of the rows. It builds indexes and analyzes tables on
// several connections, and then creates the rest and fills materialized views.
// A constraint that the rows do not meet yet waits for Settle. It can be called again after a crash.
func (m *Mirror) Finish(ctx context.Context, target pg.Endpoint) error {
	m.own.early = false
	leaves, roots := m.own.finishingJobs()
	m.own.early = m.own.phase == Created
	if err := runJobs(ctx, target, leaves); err != nil {
		return fmt.Errorf("build the target's indexes: %w", err)
	}
	_, err := m.rounds(ctx, func(r *run) error {
		r.phase, r.early, r.headChanged, r.settling = Complete, false, true, true
		r.review()
		return nil
	})
	if err == nil {
		err = runJobs(ctx, target, roots)
	}
	return err
}

// job is the statements for one table, whose locks would only make them wait for one another.
type job []string

func (s *state) finishingJobs() (leaves, roots []job) {
	for _, schema := range s.applied.parts(key{}, kindSchema) {
		for _, table := range s.applied.parts(schema.key, kindTable) {
			var statements job
			for _, index := range s.wanted.parts(table.key, kindIndex) {
				if s.applied.get(index.key) == nil && s.goal(index.key) != nil && !table.has("partition_key") {
					statements = append(statements, s.applied.indexSQL(index))
				}
			}
			analyze := "ANALYZE " + s.applied.sqlName(table)
			switch {
			case table.has("bound"): // its root's ANALYZE covers it
			case table.has("partition_key"):
				roots = append(roots, job{analyze})
			default:
				statements = append(statements, analyze)
			}
			if len(statements) > 0 {
				leaves = append(leaves, statements)
			}
		}
	}
	return leaves, roots
}

// runJobs passes over a statement that is refused: its index exists already, or solve will name the trouble.
func runJobs(ctx context.Context, target pg.Endpoint, jobs []job) error {
	queue := make(chan job, len(jobs))
	for _, j := range jobs {
		queue <- j
	}
	close(queue)
	group, ctx := task.WithContext(ctx)
	for range min(len(jobs), max(2, min(runtime.GOMAXPROCS(0), 4))) {
		group.Go(func() error {
			return target.With(ctx, func(conn *pgx.Conn) error { return work(ctx, conn, queue) })
		})
	}
	return group.Wait()
}

func work(ctx context.Context, conn *pgx.Conn, queue <-chan job) error {
	// Finish's own commit comes later, and makes these durable.
	_, err := conn.Exec(ctx, `SET synchronous_commit = off;
		SELECT set_config(name, '256MB', false) FROM pg_settings WHERE name = 'maintenance_work_mem' AND setting::int8 < 262144`)
	if err != nil {
		return err
	}
	for j := range queue {
		for _, sql := range j {
			err := pg.WithShortLocks(ctx, conn, "build an index", func(tx pgx.Tx) error {
				_, err := tx.Exec(ctx, sql)
				return err
			})
			if err != nil && !refusal(err) {
				return err
			}
		}
	}
	return nil
}
