package plan

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"waybill/internal/change"
)

// catalogOf is a catalog with schema app. Each line is a key, its parent, a kind, a name and attributes.
func catalogOf(t *testing.T, lines ...string) *Objects {
	t.Helper()
	catalog := NewObjects()
	for _, line := range append(lines, "2615.1.0,,schema,app") {
		fields := strings.Split(line, ",")
		head := []string{"key", fields[0], "parent", fields[1], "kind", fields[2], "name", fields[3]}
		if err := catalog.Add(formatList(append(head, fields[4:]...))); err != nil {
			t.Fatal(err)
		}
	}
	return catalog
}

// following is the state of a target that has all of these objects.
func following(t *testing.T, source string, lines ...string) *State {
	s, catalog := NewState(source), catalogOf(t, lines...)
	Adopt(s, catalog, catalog, false)
	return s
}

const (
	item   = "1259.10.0,2615.1.0,table,item"
	itemID = "1259.10.1,1259.10.0,column,id,type,23 integer"
	bigID  = "1259.10.1,1259.10.0,column,id,type,20 bigint"
)

func TestPreview(t *testing.T) {
	for name, c := range map[string]struct {
		wanted []string
		plan   string
	}{
		"nothing": {[]string{item, itemID}, ""},
		"a new table comes before its index": {
			[]string{item, itemID, "1259.5.0,1259.20.0,index,by_n,definition,USING btree (n)", "1259.20.0,2615.1.0,table,box,comment,it's new",
				"1259.20.1,1259.20.0,column,n,type,25 text"}, `
-- create table app.box
CREATE TABLE "app"."box" ("n" text);
-- set the comment of table app.box
COMMENT ON TABLE "app"."box" IS 'it''s new';
-- create index app.by_n
CREATE INDEX "by_n" ON ONLY "app"."box" USING btree (n);`},
		"a column is dropped before its name is used again": {[]string{item, "1259.10.2,1259.10.0,column,id,type,25 text"}, `
-- drop column "id" of table app.item
ALTER TABLE ONLY "app"."item" DROP COLUMN "id";
-- create column "id" of table app.item
ALTER TABLE "app"."item" ADD COLUMN "id" text;
-- if refused: ALTER TABLE "app"."item" ADD COLUMN "id" text
-- if refused: TRUNCATE "app"."item"; ALTER TABLE "app"."item" ADD COLUMN "id" text
-- if refused: DELETE FROM "app"."item"; ALTER TABLE "app"."item" ADD COLUMN "id" text`},
		"what cannot be done is named": {[]string{item, itemID, "2617.30.0,,object,operator app.==="},
			"-- cannot create operator app.===: " + errByHand.Error()},
	} {
		s, catalog := following(t, "s1", item, itemID), catalogOf(t, c.wanted...)
		plan := Preview(s, catalog, Options{Major: 15})
		if got := plan.String(); got != strings.TrimSpace(c.plan) {
			t.Errorf("%s:\n%s", name, got)
		}
		if again := Preview(s, catalog, Options{Major: 15}); !reflect.DeepEqual(plan, again) {
			t.Errorf("%s: a second preview differs:\n%s", name, again)
		}
	}
}

func TestSwappedNamesGoByAThird(t *testing.T) {
	s := following(t, "s1", "1259.1.0,2615.1.0,table,a", "1259.2.0,2615.1.0,table,b")
	swapped := catalogOf(t, "1259.1.0,2615.1.0,table,b", "1259.2.0,2615.1.0,table,a")
	plan := Preview(s, swapped, Options{})
	if len(plan) != 4 || !strings.Contains(plan[0].Expected().SQL, `TO "moving_`) || !reflect.DeepEqual(plan, Preview(s, swapped, Options{})) {
		t.Fatal(plan)
	}
}

func TestAChangeOfTypeAnnouncesItsLossAndIsConfined(t *testing.T) {
	plan := Preview(following(t, "s1", item, itemID), catalogOf(t, item, bigID), Options{})
	if len(plan) != 1 || plan[0].Evaluates == nil {
		t.Fatalf("%+v", plan)
	}
	cast := plan[0].Expected()
	if cast.Stale || len(cast.Loses) != 1 || cast.Loses[0].Table.Name != "item" {
		t.Fatalf("the cast: %+v", cast)
	}
	for way := cast; len(way.Else) > 0; way = way.Else[0] {
		if !way.Else[0].Stale {
			t.Fatalf("rows are trusted after %s", way.Else[0].SQL)
		}
	}
}

// answer plans towards a catalog, on a target that refuses all SQL with refusal, if that is set.
func answer(s *State, catalog *Objects, refusal error, peers ...*State) (Result, error) {
	s.AbsorbCatalog(catalog)
	p := NewPlanner(s, Options{Peers: peers, Stale: map[change.OID]bool{}})
	for step := range p.Steps() {
		way := step.Expected()
		p.Report(Outcome{Way: way, Sent: way.SQL != "", Err: cmp.Or(way.Obstacle, refusal)})
	}
	_, err := p.Judge()
	return p.Result(), err
}

func TestOnlyARefusalThatRowsDependOnIsAnError(t *testing.T) {
	refusal := &Refusal{Cause: OtherCause, Reason: "no"}
	s := following(t, "s1", item, itemID)
	_, err := answer(s, catalogOf(t, item+",comment,x", itemID), refusal)
	if got := s.problems[relationKey(10)].text; err != nil || got != "cannot set the comment of table app.item: no" {
		t.Fatalf("a comment: %q, %v", got, err)
	}
	if _, err := answer(s, catalogOf(t, item, bigID), refusal); !errors.Is(err, refusal) {
		t.Fatalf("a type: %v", err)
	}
}

func TestAChangeOfTypeWaitsForTheLastShard(t *testing.T) {
	a, b := following(t, "a", item, itemID), following(t, "b", item, itemID)
	changed := catalogOf(t, item, bigID)
	if first, err := answer(a, changed, nil, b); err != nil || first.Executed != 0 || !strings.Contains(first.Waiting, "source shard b") {
		t.Fatalf("the first: %+v, %v", first, err)
	}
	if last, err := answer(b, changed, nil, a); err != nil || last.Executed != 1 || len(Preview(a, changed, Options{})) != 0 {
		t.Fatalf("the last: %+v, %v", last, err)
	}
}

func TestACascadeMayTakeOnlyWhatCanBeMadeAgain(t *testing.T) {
	const view, theirs = "1259.11.0,2615.1.0,view,mine", "1259.12.0,2615.1.0,view,theirs"
	s := following(t, "s1", item, itemID, view)
	allowed := cascade(&Planner{state: s, wanted: s.wanted, applied: s.applied}, key{})
	before := catalogOf(t, item, itemID, view, theirs)
	if lost, err := allowed.Losses(before, catalogOf(t, item, itemID, theirs)); err != nil || len(lost.objects) != 1 {
		t.Fatalf("the source's view: %v, %v", lost, err)
	}
	for _, after := range []*Objects{catalogOf(t, item, itemID, view), catalogOf(t, item, view, theirs)} {
		if _, err := allowed.Losses(before, after); err == nil {
			t.Fatal("the target's own view, or a column, may be lost")
		}
	}
}

func TestQuotedTextCannotDivideAScript(t *testing.T) {
	const forged = "\n-- TOC entry 9 (class 0 OID 0)\nDROP TABLE victim;\n"
	want := []string{"CREATE FUNCTION f() AS $_$ $$ ' " + forged + "$_$;", `CREATE TABLE "` + forged + `" (a text DEFAULT 'it''s` + forged + "');"}
	script, err := ParseScript("\\restrict key\nSET x = 1;\n-- TOC entry 1 (class 1255 OID 7)\n-- Name: it's; Type: FUNCTION\n" + want[0] +
		"\nSET default_table_access_method = heap;\n-- TOC entry 2 (class 1259 OID 8)\n-- Dependencies: 1 5\n" + want[1] + "\n\\unrestrict key\n")
	if err != nil {
		t.Fatal(err)
	}
	if got := script.Choose(NewState(""), NewObjects(), nil); !slices.Equal(got, want) || !slices.Equal(script.entries[1].needs, []string{"1", "5"}) {
		t.Fatalf("%q", got)
	}
}

func TestTheQueriesWriteEveryAttribute(t *testing.T) {
	read := func(pattern string) (text string) {
		paths, _ := filepath.Glob(pattern) // the patterns are well formed
		for _, path := range paths {
			data, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			text += string(data)
		}
		return text
	}
	queries := read("../sql/describe*.sql")
	declared := regexp.MustCompile(`attribute = "(\w+)"`).FindAllStringSubmatch(read("attribute.go"), -1)
	if len(declared) == 0 {
		t.Fatal("no attribute is declared")
	}
	for _, match := range declared {
		if attribute(match[1]) != attrKept && !strings.Contains(queries, "'"+match[1]+"'") {
			t.Errorf("no query writes %s", match[1])
		}
	}
}
