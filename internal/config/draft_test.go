package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestADraftReadsBackWhateverItsNames(t *testing.T) {
	databases := []string{"shop", "a b", "a/b", "007", "null", "日本", `it's "${HOME}" \ $HOME?x=1#`, strings.Repeat("x", 63)}
	for _, server := range []string{
		"postgres://admin:$SECRET@old", "postgresql://admin@old:5432,older:5433/postgres?dbname=other&sslmode=disable",
		"host=old user=admin password=$SECRET dbname=postgres",
	} {
		var links []DraftLink
		for _, name := range databases {
			to := strings.ReplaceAll(server, "old", "new")
			links = append(links, DraftLink{name, InDatabase(server, name), InDatabase(to, name)})
		}
		path := filepath.Join(t.TempDir(), "waybill.yaml")
		if err := os.WriteFile(path, Draft(links), 0o600); err != nil {
			t.Fatal(err)
		}
		file, err := Load(path)
		if err != nil || len(file.Links) != len(databases) {
			t.Fatalf("%v in:\n%s", err, Draft(links))
		}
		for i, l := range file.Links {
			from, to := l.From.Home().Address(), l.To.Home().Address()
			if from != "old:5432/"+databases[i] || to != "new:5432/"+databases[i] || !l.Create {
				t.Errorf("%s: link %s leads from %s to %s", server, l.Name, from, to)
			}
		}
	}
}
