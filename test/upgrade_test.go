package test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"waybill/internal/pgtest"
	"waybill/test/harness"
)

// testdata/v1 is all that the first release stored for a site of two shards with a link, a topic and a move that was
// killed. The topic has a dead letter, four messages in a ledger of which one is due, and one more in an outbox.
func TestAllThatTheFirstReleaseStoredGoesOn(t *testing.T) {
	t.Parallel()
	delivered := make(chan string, 100)
	hook := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // a short one fails the test below
		delivered <- string(body)
	}))
	defer hook.Close()
	dbs := map[string]*pgtest.DB{"e1": pgtest.Source(t), "e2": pgtest.Source(t), "west": pgtest.Target(t)}
	urls, addresses := []string{"${HOOK}", hook.URL}, []string{}
	for name, db := range dbs {
		urls = append(urls, "${"+strings.ToUpper(name)+"}", db.URL())
		addresses = append(addresses, "127.0.0.1:6615/"+name, db.Endpoint(name).Address())
	}
	read := func(name string, replacements []string) string {
		text, err := os.ReadFile("testdata/v1/" + name)
		pgtest.Must(t, err)
		return strings.NewReplacer(replacements...).Replace(string(text))
	}
	for name, db := range dbs {
		db.Session().Exec(read(name+".sql", addresses))
	}
	w := harness.Config(t, read("waybill.yaml", urls))
	pgtest.Must(t, os.CopyFS(filepath.Join(w.Dir, "waybill-data", "topics"), os.DirFS("testdata/v1/topics")))

	requireText(t, w.Must("range", "move", "east", "tenants", "--at", "[50]", "--to", "e2").Stdout, "1 verified")
	if dbs["e1"].Try("INSERT INTO public.orders VALUES (50, 2)") == nil {
		t.Error("the former owner takes the range's writes")
	}
	node := w.Start("run")
	w.Must("topic", "retry", "mail", "mailer")
	got := map[string]bool{}
	for !got[`"dead"`] || !got[`"soon"`] || !got[`"unread"`] {
		select {
		case body := <-delivered:
			got[body] = true
		case <-time.After(pgtest.Patience):
			t.Fatalf("only %v arrived:\n%s", got, node.Output())
		}
	}
	requireText(t, w.Must("topic", "list", "mail").Stdout, "k1", "k2", "k3")

	for _, shard := range []string{"e1", "e2"} {
		dbs[shard].Exec("ALTER TABLE public.orders ADD paid bool DEFAULT true")
	}
	w.Must("wait", "--timeout", "1m")
	dbs["west"].Expect("TABLE orders ORDER BY 1", "1|1|a|t\n50|1|b|t\n100|1|c|t")
	node.Stop()
}
