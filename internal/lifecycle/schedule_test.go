package lifecycle

import (
	"strings"
	"testing"
	"time"

	"waybill/internal/pgtest"
)

func TestSchedulesReadAsACrontabDoes(t *testing.T) {
	for _, c := range []struct{ schedule, zone, from, want string }{
		{"0 3 * * 7", "UTC", "2026-06-01", "06-07 03:00 +0000, 06-14 03:00 +0000"},
		{"0 3 * * 6-7", "UTC", "2026-06-01", "06-06 03:00 +0000, 06-07 03:00 +0000, 06-13 03:00 +0000"},
		{"0 3 * JUN sat-Sun", "UTC", "2026-06-01", "06-06 03:00 +0000, 06-07 03:00 +0000, 06-13 03:00 +0000"},
		{"0 0 3 * fri", "UTC", "2026-06-01", "06-03 00:00 +0000, 06-05 00:00 +0000"},
		{"0 0 */2 * fri", "UTC", "2026-06-01", "06-05 00:00 +0000, 06-19 00:00 +0000"},
		{"*/60 */24 * * *", "UTC", "2026-06-01", "06-02 00:00 +0000, 06-03 00:00 +0000"},
		{"@weekly", "UTC", "2026-06-01", "06-07 00:00 +0000, 06-14 00:00 +0000"},
		{"@every 90m", "UTC", "2026-06-01", "06-01 01:30 +0000, 06-01 03:00 +0000"},

		{"30 2 * * *", "America/New_York", "2026-03-08", "03-08 03:00 -0400, 03-09 02:30 -0400"},
		{"30 1 * * *", "America/New_York", "2026-11-01", "11-01 01:30 -0400, 11-02 01:30 -0500"},
		{"0,30 2,3 * * *", "America/New_York", "2026-03-08", "03-08 03:00 -0400, 03-08 03:30 -0400, 03-09 02:00 -0400"},
		{"30 * * * *", "America/New_York", "2026-03-08", "03-08 00:30 -0500, 03-08 01:30 -0500, 03-08 03:30 -0400"},
		{"@hourly", "America/New_York", "2026-11-01", "11-01 01:00 -0400, 11-01 01:00 -0500, 11-01 02:00 -0500"},
		{"0 * 1 12 *", "America/New_York", "2026-06-01", "12-01 00:00 -0500, 12-01 01:00 -0500"},
		{"@daily", "America/Santiago", "2026-09-05", "09-06 01:00 -0300, 09-07 00:00 -0300"},
		{"30 23 * * *", "America/Santiago", "2026-04-04", "04-04 23:30 -0300, 04-05 23:30 -0400"},
		{"15 2 * * *", "Australia/Lord_Howe", "2026-10-04", "10-04 02:30 +1100, 10-05 02:15 +1100"},
	} {
		zone, err := time.LoadLocation(c.zone)
		pgtest.Must(t, err)
		schedule, err := Spec{Schedule: c.schedule, Zone: zone}.schedule()
		pgtest.Must(t, err)
		at, err := time.ParseInLocation(time.DateOnly, c.from, zone)
		pgtest.Must(t, err)
		var runs []string
		for range strings.Split(c.want, ",") {
			at = schedule.Next(at)
			runs = append(runs, at.In(zone).Format("01-02 15:04 -0700"))
		}
		equal(t, c.schedule+" in "+c.zone, strings.Join(runs, ", "), c.want)
	}
	for _, schedule := range []string{"0 0 30 2 *", "0 0 * * 8", "* * * *", "@reboot", "CRON_TZ=UTC 0 0 * * *", " "} {
		if _, err := (Spec{Schedule: schedule}).schedule(); err == nil {
			t.Errorf("%q was accepted", schedule)
		}
	}
}

func TestANodeThatStartsInARepeatedHourDoesNotRunAgain(t *testing.T) {
	zone, err := time.LoadLocation("America/New_York")
	pgtest.Must(t, err)
	schedule, err := Spec{Schedule: "30 1 * * *", Zone: zone}.schedule()
	pgtest.Must(t, err)
	secondTenPastOne := time.Date(2026, 11, 1, 6, 10, 0, 0, time.UTC)
	equal(t, "next run", schedule.Next(secondTenPastOne).In(zone).Format(time.DateTime), "2026-11-02 01:30:00")
}
