package config_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"waybill/internal/config"
	"waybill/internal/pgtest"
)

func sampleFile(t testing.TB) string {
	data, err := os.ReadFile("testdata/waybill.yaml")
	pgtest.Must(t, err)
	return string(data)
}

func parseFile(t *testing.T, text string) *config.File {
	t.Helper()
	f, err := config.Parse("/etc/waybill/waybill.yaml", []byte(text))
	pgtest.Must(t, err)
	return f
}

func TestTheSampleReadsTheSameHoweverItIsSaved(t *testing.T) {
	sample := sampleFile(t)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)
	pgtest.Must(t, err)
	const want = "/etc/waybill/data 127.0.0.1:7480 [http://127.0.0.1:2379] [{dr " +
		"{east [e2 (east-1:5432/shop) e1 (east-2:5432/shop)] [{readings [public.readings] [] [{k1 false} {k2 true}] map[] map[e1:[100 50] e2:[]]} " +
		"{customers [public.accounts public.orders] [customer_id] [] map[] map[]}] []  [] /etc/waybill/waybill.yaml /etc/waybill/data} " +
		"{west [west (west:5432/shop)] [] []  [] /etc/waybill/waybill.yaml /etc/waybill/data} " +
		"[public.*] atomic 8589934592 67108864 5000 36h0m0s true}]"
	t.Setenv("PGPORT", "5432")
	for name, text := range map[string]string{
		"plain":           sample,
		"CRLF":            strings.ReplaceAll(sample, "\n", "\r\n"),
		"CR":              strings.ReplaceAll(sample, "\n", "\r"),
		"BOM":             "\ufeff" + sample,
		"UTF-16":          utf16,
		"markers":         "%YAML 1.2\n---\n" + sample + "...\n",
		"trailing blanks": strings.ReplaceAll(sample, "\n", " \t\n"),
		"Latin-1 comment": "\t# Z\xfcrich ${UNSET}\n" + sample,
		"other spellings": strings.NewReplacer("8GiB", "8 GB", "true", "yes", "atomic", "Atomic", "5000", "'5_000'", "1d12h", "36 hours", `["public.*"]`, "public.*").Replace(sample),
	} {
		f := parseFile(t, text)
		l := f.Links[0]
		got := fmt.Sprintf("%v %v %v [{%v %v %v %v %v %v %v %v %v %v}]", f.DataDir, f.Console.Listen, f.Etcd.Endpoints,
			l.Name, l.From, l.To, l.Tables, l.Consistency, l.MaxRetainedWAL, l.QueueLimit, l.MaxRowsPerSecond, l.VerifyEvery, l.AutoRepair)
		if got != want {
			t.Errorf("%s:\n got %s\nwant %s", name, got, want)
		}
	}
}

func TestFaultsNameTheLineAndTheFix(t *testing.T) {
	const url = "postgres://app:hunter2@east-1/shop"
	for _, c := range []struct{ old, typed, want string }{
		{"queue_limit", "queue-limit", `:27: unknown key "queue-limit" in dr; did you mean queue_limit?`},
		{"links:", "Link:", `:20: unknown key "Link" in the file; did you mean links?`},
		{"auto_repair", "colour", `:30: unknown key "colour" in dr; the keys here are from, to,`},
		{"64MiB", "64", `:27: queue_limit: "64" has no unit; write 64MiB`},
		{"8GiB", "1,5GiB", `:26: max_retained_wal: "1,5GiB" is not a size`},
		{"1d12h", "3600", `:29: verify_every: "3600" is not a duration`},
		{"1d12h", "1M", `:29: verify_every: "1M" could be minutes or months`},
		{"5000", "5.000", `:28: max_rows_per_second: "5.000" is not a whole number`},
		{"atomic", "atomik", `:25: consistency cannot be "atomik"; did you mean atomic?`},
		{"true", "maybe", `:30: auto_repair cannot be "maybe"; write true or false`},
		{"to: west", "to: wset", `:23: unknown site "wset"; did you mean west?`},
		{"to: west", "to: " + url, `:23: to must name a site, not an address`},
		{"to: west", "to: east", `:21: link dr leads from e2 back to the same database`},
		{"    to: west\n", "", `:21: dr has no to`},
		{"to: west", "to: west\n    to: east", `:24: "to" is already set on line 23`},
		{"    to: west", "\tto: west", `:23: this line is indented with a tab`},
		{"to: west", "to:\u00a0west", `:23: this line holds the invisible character U+00A0`},
		{"to: west", "to:west", `:23: not valid YAML`},
		{"to: west", "to: “west”", `:23: to starts with a typographic quotation mark`},
		{`["public.*"]`, "[*.orders]", `:24: a value that starts with *`},
		{`["public.*"]`, "a, b", `:24: tables holds a comma outside a list`},
		{`["public.*"]`, "[a.b.c]", `:24: tables: 'a.b.c' is not a table pattern`},
		{`["public.*"]`, "[]", `:24: tables is an empty list`},
		{`["public.*"]`, "", `:24: tables has no value`},
		{"  dr:", "  - dr:", `:20: links must hold "key: value" lines, not a list`},
		{"  dr:", "  ../dr:", `:21: this key cannot be a name`},
		{"e2: min", "e3: min", `:14: unknown shard "e3"`},
		{"        hash: [customer_id]\n", "", `:15: placement customers needs either hash or range`},
		{url, "${WAYBILL_TEST_UNSET}", `:8: the environment variable WAYBILL_TEST_UNSET is not set`},
		{url, "${URL", `:8: ${ starts no variable`},
		{url, "", `:8: e2 has no address`},
		{url, `"` + url, `not valid YAML`},
		{url, "postgres://app:hunter2%zz@east-1/shop", `:8: cannot read the address of e2`},
		{url, url + ": x", `:8: not valid YAML`},
		{"e2: " + url, url + ":", `:8: this key cannot be a name`},
		{"127.0.0.1:7480", "http://localhost:7480", `:2: listen: this is not an address to listen on`},
		{"http://127.0.0.1:2379", "http://me:hunter2@127.0.0.1:2379", `:3: an endpoint of etcd holds a user name`},
		{"links:", "console: {token hunter2}\nlinks:", `:20: unknown key "token" in console`},
		{"to: west", "to:", `:23: to has no value`},
		{"data_dir", "```yaml\ndata_dir", `remove the lines of backticks`},
		{"links:", "---\nlinks:", `:21: a second YAML document starts here`},
		{"./data", strings.Repeat("[", 100_000), `:1: values are nested too deeply`},
		{sampleFile(t), "# nothing\n", `:1: the file is empty`},
	} {
		_, err := config.Parse("waybill.yaml", []byte(strings.Replace(sampleFile(t), c.old, c.typed, 1)))
		if got := fmt.Sprint(err); !strings.Contains(got, c.want) || strings.Contains(got, "hunter2") {
			t.Errorf("%.60q:\n got %s\nwant %s", c.typed, got, c.want)
		}
	}
}

func TestVariablesFillValuesAndNothingElse(t *testing.T) {
	t.Setenv("ODD", "a: b, }] #c\nlisten: off ${ODD}")
	t.Setenv("HOST", "east-9")
	f := parseFile(t, "node: $${HOST}-$5\nconsole: {token: ${ODD}}\nsites: {east: postgres://${HOST}:1/shop}")
	if string(f.Console.Token) != os.Getenv("ODD") || f.Console.Listen != "" || f.Node != "${HOST}-$5" || f.Sites["east"].Home().Address() != "east-9:1/shop" {
		t.Errorf("read %+v", f)
	}
	if shown := fmt.Sprintf("%v %+v %#v", f, f, f); strings.Contains(shown, "a: b") {
		t.Errorf("the token is printed: %s", shown)
	}
}

func TestAnchorsShareSettings(t *testing.T) {
	f := parseFile(t, `
sites: {a: host=a, b: host=b, 007: host=c}
links:
  one: &base {from: a, to: b, verify_every: 5m}
  two: {<<: *base, to: 007}`)
	if two := f.Links[1]; two.From.Name != "a" || two.To.Name != "007" || two.VerifyEvery != 5*time.Minute {
		t.Errorf("read %+v", two)
	}
}

func TestLinksIntoOneTargetMustNotOverlap(t *testing.T) {
	for _, c := range []struct {
		first, second string
		refused       bool
	}{
		{"", "", true},
		{"", "tables: [x.t]", true},
		{"tables: [x.a*]", "tables: ['*z']", true},
		{"tables: [orders]", "tables: [public.orders]", true},
		{"tables: [Orders]", `tables: ['"o"[a-z]ders']`, true},
		{"tables: [x.*]", "tables: [y.*]", false},
		{"tables: [x.a*]", "tables: [b*]", false},
		{"exclude_tables: [y.*]", "tables: [y.t*]", false},
		{"exclude_tables: [y.t]", "tables: [y.t*]", true},
	} {
		_, err := config.Parse("waybill.yaml", fmt.Appendf(nil, `
sites: {a: host=a, b: host=b, hub: host=hub, alias: host=hub}
links:
  one: {from: a, to: hub, %s}
  two: {from: b, to: alias, %s}`, c.first, c.second))
		if (err != nil) != c.refused || c.refused && !strings.Contains(err.Error(), ":5: links one and two could both write") {
			t.Errorf("{%s} and {%s}: %v", c.first, c.second, err)
		}
	}
}

func TestALargeFileIsRefused(t *testing.T) {
	path := filepath.Join(t.TempDir(), "waybill.yaml")
	pgtest.Must(t, os.WriteFile(path, []byte(sampleFile(t)+strings.Repeat("#", config.MaxFileBytes)), 0o600))
	if _, err := config.Load(path); err == nil || !strings.Contains(err.Error(), "limit of 1 MiB") {
		t.Errorf("got %v", err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sampleFile(f))
	f.Add("a: &x [*x, ${A:-b}]\n<<: *x\n? !!str b\n: |\n  c")
	f.Fuzz(requireReadOrLocated)
}

func requireReadOrLocated(t *testing.T, text string) {
	file, err := config.Parse("waybill.yaml", []byte(text))
	if fault, located := errors.AsType[*config.Error](err); file == nil && (!located || fault.Line < 1) {
		t.Errorf("a fault without a line: %v", err)
	}
}

func TestSlipsOfTheKeyboardGetALine(t *testing.T) {
	slips := []string{"", ":", ": ", "- ", "\n", "  ", "[", "]", "{", "}", ",", `"`, "'", "#", "&a ", "*a", "!", "!!", "|", ">", "? ", "<<: ", "${", "%", "\n---\n"}
	sample, random := sampleFile(t), rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		text := sample
		for range 1 + random.IntN(3) {
			at := random.IntN(len(text) - 8)
			text = text[:at] + slips[random.IntN(len(slips))] + text[at+random.IntN(8):]
		}
		requireReadOrLocated(t, text)
	}
}
