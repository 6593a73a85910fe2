package lifecycle

import (
	"errors"
	"strconv"
	"strings"
	"time"

	cron "github.com/netresearch/go-cron"

	"waybill/internal/lifecycle/segment"
)

// schedule is nil for a group that runs only on request.
func (s Spec) schedule() (cron.Schedule, error) {
	if s.Schedule == "" {
		return nil, nil
	}
	if strings.Contains(s.Schedule, "TZ=") {
		return nil, errors.New("the time zone belongs in time_zone")
	}
	parsed, err := cron.ParseStandard(withoutLongSteps(s.Schedule))
	fields, isCalendar := parsed.(*cron.SpecSchedule)
	if !isCalendar {
		return parsed, err
	}
	fields.Location = time.UTC
	if words := strings.Fields(s.Schedule); len(words) == 5 {
		// In a crontab either of the two days is enough, unless one of them starts with a star.
		fields.DowOrDom = !strings.ContainsAny(words[2][:1]+words[4][:1], "*?")
	}
	if fields.Next(time.Now()).IsZero() {
		return nil, errors.New("that date never comes")
	}
	return calendar{fields, s.zone()}, nil
}

// withoutLongSteps rewrites a step that spans its whole field, as in */24 for hours. A crontab takes that, and the library does not.
func withoutLongSteps(schedule string) string {
	words := strings.Fields(schedule)
	fields := []struct{ first, size int }{{0, 60}, {0, 24}, {1, 31}, {1, 12}, {0, 7}}
	if len(words) != len(fields) {
		return schedule
	}
	for i, field := range fields {
		text, stepped := strings.CutPrefix(words[i], "*/")
		if step, err := strconv.Atoi(text); stepped && err == nil && step >= field.size {
			words[i] = strconv.Itoa(field.first)
		}
	}
	return strings.Join(words, " ")
}

// calendar follows a zone's wall clock. A time that the clocks skip comes when they jump, and one that they
// repeat comes once. The library does neither in every zone, so it sees only wall clocks, written as UTC.
type calendar struct {
	fields *cron.SpecSchedule
	zone   *time.Location
}

func (c calendar) Next(after time.Time) time.Time {
	if next, found := c.nextHourly(after); found {
		return next
	}
	clock := segment.Axis{Kind: segment.Timestamp, Zone: c.zone}
	wall := c.fields.Next(clock.Point(after))
	for !wall.IsZero() && !clock.Moment(wall).After(after) { // it came before the clocks went back
		wall = c.fields.Next(wall)
	}
	return clock.Moment(wall)
}

// nextHourly is for a schedule of every hour, which keeps its pace: the hour that is repeated is one more hour.
func (c calendar) nextHourly(after time.Time) (next time.Time, found bool) {
	const everyHour = 1<<24 - 1
	if c.fields.Hour&everyHour != everyHour {
		return next, false
	}
	for _, offset := range []time.Duration{c.offset(after), c.offset(after.Add(time.Hour))} {
		candidate := c.fields.Next(after.UTC().Add(offset)).Add(-offset)
		if c.offset(candidate) == offset && (!found || candidate.Before(next)) {
			next, found = candidate, true
		}
	}
	return next, found
}

func (c calendar) offset(at time.Time) time.Duration {
	_, seconds := at.In(c.zone).Zone()
	return time.Duration(seconds) * time.Second
}
