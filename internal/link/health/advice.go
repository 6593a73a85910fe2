package health

import (
	"fmt"
	"slices"
	"strings"

	"waybill/internal/link/state"
	"waybill/internal/pg"
)

// named is how many things of one kind a reason spells out.
const named = 10

// listed joins texts, and says so if it leaves some out.
func listed(texts []string, separator string) string {
	if more := len(texts) - named; more > 0 {
		texts = append(slices.Clip(texts[:named]), fmt.Sprintf("and %d more", more))
	}
	return strings.Join(texts, separator)
}

// explain names a lane's differences, and what would mend them.
func (f *laneFacts) explain(spec state.Spec) string {
	var tables, parts []string
	for _, d := range f.verdict.Differences {
		if _, detail, outsideRows := strings.Cut(d.Detail, ":"); outsideRows {
			parts = append(parts, withAdvice(d.Table+" differs:"+detail, f.advise(spec, d)))
		} else {
			tables = append(tables, d.Table)
		}
	}
	if len(tables) > 0 {
		verb := " differ"
		if len(tables) == 1 {
			verb = " differs"
		}
		parts = slices.Insert(parts, 0, withAdvice(listed(tables, ", ")+verb, f.advise(spec, state.Difference{})))
	}
	return listed(parts, "; ")
}

func withAdvice(what, advice string) string {
	if advice == "" {
		return what
	}
	return what + "; " + advice
}

// advise says what would mend a difference. It is "" for one whose detail says that.
func (f *laneFacts) advise(spec state.Spec, d state.Difference) string {
	var text string
	switch {
	case f.hidden && d.Detail != "":
		text = "for the details, run " + spec.Command("status") + " as the link's own role"
	case strings.HasSuffix(d.Fix, " on "+f.from):
		text = "to mend it, run " + d.Fix
	case d.Fix != "":
		text = "to mend it, run " + d.Fix + " on the target, and then " + spec.Command("verify")
	case !d.IsOf(pg.KindTable) || d.Ignore.Kind != "":
		text = "to mend it, run " + spec.Command("verify", "--repair")
	}
	if d.Ignore.Kind != "" {
		text += d.Ignore.Hint()
	}
	return text
}

// switchoverObstacles is what a switchover would refuse on, as far as a status can tell.
func (s *Status) switchoverObstacles() []string {
	obstacles := []string{}
	switch {
	case s.Health == Diverged, s.Health == Unavailable:
		obstacles = append(obstacles, "the link is "+string(s.Health))
	case s.State == Paused, s.State == Blocked:
		obstacles = append(obstacles, "the link is "+string(s.State))
	case s.LagSeconds == nil || s.SafeTime == nil:
		obstacles = append(obstacles, "the first copy is not complete")
	case *s.LagSeconds > MaxHealthyLag.Seconds():
		obstacles = append(obstacles, fmt.Sprintf("the target is more than %s behind", MaxHealthyLag))
	}
	if s.partial {
		obstacles = append(obstacles, "its rules leave out part of a table")
	}
	for _, remark := range s.Remarks {
		obstacles = append(obstacles, remark.String())
	}
	return obstacles
}
