package plan

import (
	"errors"
	"regexp"
	"slices"
	"strings"
)

// Script is what pg_dump would run before loading the rows. Indexes,
// constraints, triggers, owners and grants come from the catalog instead, so
// that they can follow DDL which runs while the rows are being copied.
type Script struct{ entries []entry }

// entry is the SQL for one object.
type entry struct {
	id    string
	key   key // zero for a step that is not an object, such as attaching a partition
	sql   string
	needs []string
}

var (
	entryComment = regexp.MustCompile(`^-- TOC entry (\d+) \(class (\d+) OID (\d+)\)`)

	// scriptToken finds comments, psql's commands, pg_restore's settings, and whatever is quoted or opens a quote.
	scriptToken = regexp.MustCompile(`(?m)--.*|^\\.*|^SET default_.*|'[^']*'|"[^"]*"|\$(?:[A-Za-z_]\w*)?\$`)
)

// ParseScript divides the plain SQL from pg_restore --verbose by the comments
// above its objects. Quoted text is skipped, as a user could put such a comment there.
func ParseScript(sql string) (*Script, error) {
	entries := []entry{{}} // the first takes the settings at the top
	for {
		last, at := &entries[len(entries)-1], scriptToken.FindStringIndex(sql)
		if at == nil {
			last.sql += sql
			return &Script{entries[1:]}, nil
		}
		before, token, rest := sql[:at[0]], sql[at[0]:at[1]], sql[at[1]:]
		last.sql += before
		if token[0] == '$' {
			body, after, closed := strings.Cut(rest, token)
			if !closed {
				return nil, errors.New("pg_restore's output is cut short")
			}
			token, rest = token+body+token, after
		}
		if strings.ContainsAny(token[:1], `$'"`) {
			last.sql += token
		} else if m := entryComment.FindStringSubmatch(token); m != nil {
			entries = append(entries, entry{id: m[1], key: parseKey(m[2] + "." + m[3] + ".0")})
		} else if needs, ok := strings.CutPrefix(token, "-- Dependencies:"); ok {
			last.needs = strings.Fields(needs)
		}
		sql = rest
	}
}

// The OIDs of catalogs.
const (
	pgAttrdef       = 2604
	pgForeignServer = 1417
)

// Choose leaves out what the target has, what is not selected, what its author must run, and what depends on that.
// isLesser says that a role has fewer rights than Waybill's.
func (script Script) Choose(s *State, target *Objects, isLesser func(role string) bool) (statements []string) {
	actual := target.byAddress()
	present, unselected, owners := map[string]bool{}, map[string]bool{}, map[string]string{}
	for _, e := range script.entries {
		o, sql := s.wanted.get(e.key), strings.TrimSpace(e.sql)
		finishes := e.key.catalog == pgAttrdef || e.key == key{} && strings.HasPrefix(sql, "ALTER ")
		owners[e.id] = s.wanted.owned(o).get(attrOwner)
		lesserOwns := func(id string) bool { return owners[id] != "" && isLesser(owners[id]) }
		switch {
		case s.belongs(o, maxNeeds) && actual[s.wanted.address(o)] != nil:
			present[e.id] = true
		case strings.HasPrefix(sql, "CREATE USER MAPPING "),
			o == nil && e.key.catalog == pgForeignServer, // Waybill's own
			o != nil && !s.belongs(o, maxNeeds),
			len(s.wanted.omittedColumns(o)) > 0, // the planner creates it without them
			s.wanted.runsCode(sql) && (lesserOwns(e.id) || o == nil && slices.ContainsFunc(e.needs, lesserOwns)),
			slices.ContainsFunc(e.needs, func(id string) bool { return unselected[id] || finishes && present[id] }):
			unselected[e.id] = true
		case sql != "":
			statements = append(statements, sql)
		}
	}
	return statements
}
