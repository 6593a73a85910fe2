package rows

import (
	"strconv"
	"testing"

	"waybill/internal/change"
)

func TestAnAnswerServesOnlyTheValuesThatAConditionCannotTellApart(t *testing.T) {
	rel := &change.Relation{Columns: []change.Column{{Name: "n", Type: 23, Key: true}}}
	for condition, c := range map[Condition]struct {
		holds func(n int) bool
		asks  int
	}{
		"((n > '-5'::integer) AND (n <= 9))":          {func(n int) bool { return n > -5 && n <= 9 }, 5},
		"(n = ANY (ARRAY[(7)::bigint, (9)::bigint]))": {func(n int) bool { return n == 7 || n == 9 }, 5},
		"((n % 2) = 0)":               {func(n int) bool { return n%2 == 0 }, 41},
		"((n > 3) AND (abs(n) < 10))": {func(n int) bool { return n > 3 && n < 10 }, 41},
	} {
		rule := &Rule{Where: "as written", Condition: condition, Reads: []Operand{{Name: "n"}}}
		verdicts, asks := rule.Verdicts(rel), 0
		for i := range 82 {
			n := i%41 - 20
			got, err := verdicts.Holds([]change.Value{{Kind: change.Text, Data: []byte(strconv.Itoa(n))}}, func([]change.Value) (bool, error) {
				asks++
				return c.holds(n), nil
			})
			if err != nil || got != c.holds(n) {
				t.Fatalf("%s for %d: %v, %v", condition, n, got, err)
			}
		}
		if asks != c.asks {
			t.Errorf("%s: the server was asked %d times, want %d", condition, asks, c.asks)
		}
	}
}
