package lease

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"waybill/internal/pgtest"
)

func TestAssignIsEvenAndMovesLittle(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var jobs []string
		for i := range 1 + random.IntN(30) {
			jobs = append(jobs, fmt.Sprint("job", i))
		}
		members, owners := map[string]member{"first": {Jobs: jobs}}, map[string]string{}
		for range 12 {
			id := fmt.Sprint("node", random.IntN(5))
			if _, live := members[id]; live {
				delete(members, id)
			} else {
				members[id] = member{Jobs: jobs}
			}
			next := assign(owners, members)
			load := map[string]int{}
			for _, job := range jobs {
				if _, live := members[next[job]]; !live {
					t.Fatalf("%s has no live owner in %v", job, next)
				}
				if old := owners[job]; old != "" && old != next[job] && old != id && next[job] != id {
					t.Fatalf("%s came or went, and %s moved from %s to %s", id, job, old, next[job])
				}
				load[next[job]]++
			}
			for id := range members {
				if slices.Max(slices.Collect(maps.Values(load)))-load[id] > 1 {
					t.Fatalf("uneven: %v among %d", load, len(members))
				}
			}
			if again := assign(next, members); !maps.Equal(again, next) {
				t.Fatalf("the plan does not settle: %v, then %v", next, again)
			}
			owners = next
		}
	}
}

func TestAssignGivesANodeOnlyJobsThatItKnows(t *testing.T) {
	got := assign(map[string]string{"new1": "old", "gone": "old"},
		map[string]member{"old": {Jobs: []string{"both"}}, "new": {Jobs: []string{"both", "new1", "new2", "new3"}}})
	if want := map[string]string{"both": "old", "new1": "new", "new2": "new", "new3": "new"}; !maps.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestStoredFormats(t *testing.T) {
	var m member
	var p plan
	data, err := os.ReadFile("testdata/member-v1.json")
	pgtest.Must(t, err)
	pgtest.Must(t, decode(data, &m, &m.Version))
	data, err = os.ReadFile("testdata/plan-v1.json")
	pgtest.Must(t, err)
	pgtest.Must(t, decode(data, &p, &p.Version))
	if m.Node != "a" || len(m.Jobs) != 2 || p.Owners[m.Jobs[0]] != "694d8f2c" {
		t.Errorf("read %+v and %+v", m, p)
	}
	if decode([]byte(`{"version":2}`), &p, &p.Version) == nil {
		t.Error("a later format was accepted")
	}
}
