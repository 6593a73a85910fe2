package lifecycle

import (
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"waybill/internal/lifecycle/cold"
	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
)

// DuckDB returns a script that creates a view over the cold stage for each of a group's tables. A view names its
// files, so that it counts no row twice and fails if one is gone. It also fails once there are files that it does not know.
// A view goes by its table's bare name too, unless another table of the groups beside it has that name.
func DuckDB(ctx context.Context, spec Spec, beside []Spec) (string, error) {
	s := newSession(spec, true)
	defer s.close(ctx)
	st := s.stages[len(s.stages)-1]
	if !st.Cold() {
		return "", &pg.UserError{What: "group " + s.Name + " has no cold stage", Next: "name a group whose last stage is a store"}
	}
	if err := s.connectAll(ctx); err != nil {
		return "", err
	}
	on := st.shelf()
	var err error
	if on.location, err = absolute(on.location); err != nil {
		return "", err
	}
	// Listed first: a file that comes in between then makes the view fail, and not miss it.
	listed, err := on.list(ctx, s.Name)
	if err != nil {
		return "", err
	}
	files, err := s.inventory(ctx, on)
	if err != nil {
		return "", err
	}
	var script strings.Builder
	for _, name := range s.Tables {
		v := duckView{session: s, on: on, name: name, history: s.histories[name], listed: listed}
		namesake := func(other pg.Name) bool { return other != name && strings.EqualFold(other.Name, name.Name) }
		v.ambiguous = slices.ContainsFunc(append(slices.Clip(beside), spec), func(g Spec) bool { return slices.ContainsFunc(g.Tables, namesake) })
		sql, err := v.create(ctx, files)
		if err != nil {
			return "", fmt.Errorf("%s: %w", name, err)
		}
		script.WriteString(sql)
	}
	return script.String(), nil
}

type duckView struct {
	*session
	on      shelf
	name    pg.Name
	table   *partition.Table
	history partition.History
	listed  []file
	columns []cold.Shown

	ambiguous bool // its bare name
}

func (v *duckView) create(ctx context.Context, all []file) (string, error) {
	at := slices.IndexFunc(v.stages, func(st *stage) bool { return st.holder(v.name) != nil })
	if at < 0 {
		return "", nil
	}
	holder := v.stages[at].holder(v.name)
	v.table = holder.tables[v.name]
	var err error
	if v.columns, err = cold.Show(ctx, holder.control, v.table.Table); err != nil {
		return "", err
	}
	var files []file
	for _, f := range all {
		if f.arriving || !f.vague && v.tableOf(f) != v.name {
			continue
		}
		if f.faulty() {
			return "", v.faultError(v.on, f)
		}
		files = append(files, f)
	}
	shapes, err := v.byShape(ctx, v.on, files, true)
	if err != nil {
		return "", err
	}
	notes, err := v.fit(ctx, holder, shapes)
	if err != nil {
		return "", err
	}
	branches := []string{v.branch(shape{})}
	for _, shape := range shapes {
		branches = append(branches, v.branch(shape))
	}
	sql := fmt.Sprintf("%sCREATE SCHEMA IF NOT EXISTS %s;\nCREATE OR REPLACE VIEW %s AS FROM (\n%s\n) WHERE %s;\n",
		notes, pg.Ident(v.name.Schema), v.name.SQL(), strings.Join(branches, "\nUNION ALL\n"), v.guard(files))
	if !v.ambiguous && v.name.Schema != "main" {
		sql += fmt.Sprintf("CREATE OR REPLACE VIEW %s AS FROM %s;\n", pg.Ident(v.name.Name), v.name.SQL())
	}
	return sql, nil
}

func (v *duckView) reading(s shape) reading {
	if len(s.files) == 0 {
		return reading{}
	}
	return v.read(v.table, s.header.Types(), s.files[0].origin())
}

// fit settles which columns the view has, and their types. It returns comments that explain them.
func (v *duckView) fit(ctx context.Context, holder *shard, shapes []shape) (notes string, err error) {
	note := func(format string, args ...any) {
		if line := "-- " + strings.Join(strings.Fields(fmt.Sprintf(format, args...)), " ") + ".\n"; !strings.Contains(notes, line) {
			notes += line
		}
	}
	lacked, beyond := map[string]bool{}, map[string]bool{}
	for _, s := range shapes {
		r := v.reading(s)
		for _, c := range r.guessed {
			note("%s", guess(v.name, c))
		}
		for _, c := range v.columns {
			if doubt := r.doubts[c.Name]; doubt != nil {
				note("%q cannot be read: %v", c.Name, doubt)
			}
			lacked[c.Name] = lacked[c.Name] || r.stored[c.Name] == "" && r.doubts[c.Name] == nil
			beyond[c.Name] = beyond[c.Name] || slices.Contains(s.header.Beyond, r.stored[c.Name])
		}
	}
	v.columns = slices.DeleteFunc(v.columns, func(c cold.Shown) bool {
		if v.history.Column(c.Name).Expression == "" || !lacked[c.Name] {
			return false
		}
		note("%q is left out: older files lack it, and only PostgreSQL can compute it", c.Name)
		return true
	})
	for i := range v.columns {
		c := &v.columns[i]
		c.Approximate = beyond[c.Name]
		if older := v.history.Column(c.Name).Older; older != nil && lacked[c.Name] {
			if err := c.SetOlder(ctx, holder.control, *older); err != nil {
				return "", err
			}
		}
		if c.Approximate {
			note("%q is a DOUBLE: it has values that no DECIMAL can hold", c.Name)
		}
		if alias := v.alias(i); alias != c.Name {
			note("%q is called %q: DuckDB ignores the case of names", c.Name, alias)
		}
	}
	return notes, nil
}

// alias numbers all the columns whose names differ only in case, so that none answers to another's name.
func (v *duckView) alias(i int) string {
	named := func(columns []cold.Shown, name string) (n int) {
		for _, c := range columns {
			if strings.EqualFold(c.Name, name) {
				n++
			}
		}
		return n
	}
	name := v.columns[i].Name
	if named(v.columns, name) == 1 {
		return name
	}
	alias := fmt.Sprint(name, "_", named(v.columns[:i+1], name))
	for named(v.columns, alias) > 0 {
		alias += "_"
	}
	return alias
}

// branch reads the files of one shape. For no files it gives just the types.
func (v *duckView) branch(s shape) string {
	r := v.reading(s)
	list := make([]string, len(v.columns))
	for i, c := range v.columns {
		value := "NULL::" + c.DuckType()
		switch stored, found := r.stored[c.Name]; {
		case r.doubts[c.Name] != nil: // only a query that needs the column fails
			value = "error(" + cold.Literal(r.doubts[c.Name].Error()) + ")::" + c.DuckType()
		case found:
			value = c.From(s.header, stored, func(text string) string { return r.labels[c.Name].SQL(text, cold.Literal) })
		case len(s.files) > 0:
			value = c.Older()
		}
		list[i] = value + " AS " + pg.Ident(v.alias(i))
	}
	if len(s.files) == 0 {
		return "  SELECT " + strings.Join(list, ", ") + " WHERE false"
	}
	paths := make([]string, len(s.files))
	for i, f := range s.files {
		paths[i] = cold.Literal(unglob.Replace(v.on.path(f.Key)))
	}
	return fmt.Sprintf("  SELECT %s\n  FROM read_parquet([\n    %s], hive_partitioning = false)", strings.Join(list, ", "), strings.Join(paths, ",\n    "))
}

var unglob = strings.NewReplacer("[", "[[]", "*", "[*]", "?", "[?]")

// guard counts the files in the table's folders.
func (v *duckView) guard(files []file) string {
	tableFolder := func(key string) string { return path.Dir(path.Dir(key)) }
	counts := map[string]int{tableFolder(cold.Key(v.Name, v.name, "0", 0)): 0}
	for _, f := range files {
		counts[tableFolder(f.Key)] = 0
	}
	for _, f := range v.listed {
		if _, ours := counts[tableFolder(f.Key)]; ours {
			counts[tableFolder(f.Key)]++
		}
	}
	var same []string
	for _, folder := range slices.Sorted(maps.Keys(counts)) {
		pattern := unglob.Replace(v.on.path(folder)) + "/seg-*/part-" + strings.Repeat("[0-9a-f]", 16) + ".parquet"
		same = append(same, fmt.Sprintf("(SELECT count(*) FROM glob(%s)) = %d", cold.Literal(pattern), counts[folder]))
	}
	return fmt.Sprintf("(SELECT CASE WHEN %s THEN true ELSE error(%s) END)",
		strings.Join(same, " AND "), cold.Literal("the cold stage has changed; load the output of "+v.Command("sql")+" again"))
}
