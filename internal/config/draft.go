package config

import (
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

// DraftLink is a link for a new file. Its name may be any text.
type DraftLink struct{ Name, From, To string }

// Draft writes a file of links that create their targets.
func Draft(links []DraftLink) []byte {
	var sites, entries strings.Builder
	taken := map[string]bool{}
	for _, l := range links {
		name := freeName(l.Name, taken)
		fmt.Fprintf(&sites, "  old-%s: %s\n  new-%[1]s: %[3]s\n", name, literal(l.From), literal(l.To))
		fmt.Fprintf(&entries, "  %q: {from: old-%[1]s, to: new-%[1]s, create: true}\n", name)
	}
	return fmt.Appendf(nil, `# "waybill run" copies these databases and follows them. "waybill switchover" moves their writes.
# An address can take its password from ${A_VARIABLE}, or from ~/.pgpass.
sites:
%s
# With create, Waybill makes the target's database, and keeps its roles in step.
# Add "history: 7d" to a link, and its target keeps old rows, so that "waybill undo" can take a bad transaction back.
links:
%s`, &sites, &entries)
}

var unfitForName = regexp.MustCompile(`[^A-Za-z0-9_]+`)

// freeName leaves room for a site's prefix, and a number that tells two alike names apart.
func freeName(text string, taken map[string]bool) string {
	base := strings.Trim(unfitForName.ReplaceAllString(text, "-"), "-")
	base = base[:min(len(base), maxNameLength-10)]
	if base == "" {
		base = "database"
	}
	name := base
	for n := 2; taken[name]; n++ {
		name = base + "-" + strconv.Itoa(n)
	}
	taken[name] = true
	return name
}

// literal is an address as a value that reads back the same, with no $ taken for a variable.
func literal(address string) string {
	if urlForm.MatchString(address) {
		return strconv.Quote(strings.ReplaceAll(address, "$", "%24"))
	}
	return strconv.Quote(keywordDollar.ReplaceAllString(address, `$$\$1`))
}

var (
	// This is not net/url's grammar: there may be several hosts, and ? may be in the password.
	urlForm       = regexp.MustCompile(`(?s)^(postgres(?:ql)?://(?:[^@/]*@)?[^/?]*)(?:/[^?]*)?(?:\?(.*))?$`)
	keywordDollar = regexp.MustCompile(`\$([{A-Za-z_])`) // to libpq, a backslash before the second character means nothing
)

// InDatabase is the address of another database on the same server.
func InDatabase(address, database string) string {
	parts := urlForm.FindStringSubmatch(address)
	if parts == nil { // the last of a keyword's values counts
		return address + " dbname='" + strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(database) + "'"
	}
	address, separator := parts[1]+"/"+strings.ReplaceAll(url.QueryEscape(database), "+", "%20"), "?"
	for parameter := range strings.SplitSeq(parts[2], "&") {
		if parameter != "" && !strings.HasPrefix(parameter, "dbname=") {
			address, separator = address+separator+parameter, "&"
		}
	}
	return address
}
