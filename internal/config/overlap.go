package config

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"waybill/internal/link"
	"waybill/internal/site"
)

// checkApart refuses two links that could write one table: each would take the
// other's rows for damage, and a repair would delete them.
func checkApart(v value, a, b link.Spec) {
	target, shared := sharedShard(a.To, b.To)
	if !shared {
		return
	}
	if _, sameSource := sharedShard(a.From, b.From); sameSource {
		v.fail(fmt.Sprintf("links %s and %s join the same databases", a.Name, b.Name), "make them one link, with both lists of tables")
	}
	for _, p := range included(a) {
		for _, q := range included(b) {
			if intersect(widened(p), widened(q)) && !excluded(p, b) && !excluded(q, a) {
				v.fail(fmt.Sprintf("links %s and %s could both write the same tables in %s", a.Name, b.Name, target),
					"give each its own tables, with tables and exclude_tables")
			}
		}
	}
}

// sharedShard returns b's name for a database that both sites hold.
func sharedShard(a, b site.Site) (string, bool) {
	for _, x := range a.Shards {
		for _, y := range b.Shards {
			if x.Address() == y.Address() {
				return y.Name, true
			}
		}
	}
	return "", false
}

func included(spec link.Spec) []string {
	if len(spec.Tables) == 0 {
		return []string{"*.*"}
	}
	var patterns []string
	for _, pattern := range spec.Tables {
		patterns = append(patterns, qualified(pattern))
	}
	return patterns
}

func qualified(pattern string) string {
	if strings.Contains(pattern, ".") {
		return pattern
	}
	return "*." + pattern
}

var characterClass = regexp.MustCompile(`\[[^]]*]`)

// widened drops case, quotes and character classes, and so matches at least what pattern does.
func widened(pattern string) []rune {
	return []rune(characterClass.ReplaceAllString(strings.ToLower(strings.ReplaceAll(pattern, `"`, "")), "?"))
}

// excluded reports that the link leaves out every table that pattern matches.
func excluded(pattern string, spec link.Spec) bool {
	return slices.ContainsFunc(spec.ExcludeTables, func(exclusion string) bool {
		matched, err := path.Match(qualified(exclusion), pattern)
		return err == nil && matched
	})
}

// intersect reports whether some name matches both patterns. Wildcards stay
// within the schema's or the table's part.
func intersect(p, q []rune) bool {
	seen := map[[2]int]bool{}
	var from func(i, j int) bool
	from = func(i, j int) bool {
		if seen[[2]int{i, j}] {
			return false
		}
		seen[[2]int{i, j}] = true
		pMore, qMore := i < len(p), j < len(q)
		switch {
		case pMore && p[i] == '*':
			return from(i+1, j) || qMore && q[j] != '.' && from(i, j+1)
		case qMore && q[j] == '*':
			return from(i, j+1) || pMore && p[i] != '.' && from(i+1, j)
		case pMore && qMore:
			return (p[i] == q[j] || p[i] == '?' || q[j] == '?') && from(i+1, j+1)
		}
		return !pMore && !qMore
	}
	return from(0, 0)
}
