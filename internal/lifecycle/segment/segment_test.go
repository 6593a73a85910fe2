package segment

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	_ "time/tzdata"
)

func zone(t *testing.T, name string) *time.Location {
	t.Helper()
	location, err := time.LoadLocation(name)
	if err != nil {
		t.Fatal(err)
	}
	return location
}

func at(t *testing.T, text string) time.Time {
	t.Helper()
	moment, err := time.Parse(time.RFC3339, text)
	if err != nil {
		t.Fatal(err)
	}
	return moment
}

func TestCellsFollowTheWallClock(t *testing.T) {
	for _, c := range []struct {
		zone           string
		length         Length
		moment, starts string
		hours          float64
		name           string
	}{
		{"UTC", Length{Span: 7 * day}, "2026-06-01T00:00:00Z", "2026-05-28T00:00:00Z", 168, "20260528"},
		{"UTC", Length{Span: day}, "1969-12-31T23:59:59Z", "1969-12-31T00:00:00Z", 24, "19691231"},
		{"UTC", Length{Months: 3}, "1969-11-05T00:00:00Z", "1969-10-01T00:00:00Z", 92 * 24, "19691001"},
		{"Europe/Berlin", Length{Span: day}, "2026-03-29T12:00:00Z", "2026-03-29T00:00:00+01:00", 23, "20260329"},
		{"Europe/Berlin", Length{Span: day}, "2026-10-25T12:00:00Z", "2026-10-25T00:00:00+02:00", 25, "20261025"},
		{"Europe/Berlin", Length{Span: time.Hour}, "2026-10-25T02:30:00+01:00", "2026-10-25T02:00:00+02:00", 2, "2026102502"},
		{"Asia/Kathmandu", Length{Span: 90 * time.Minute}, "2026-06-01T02:00:00+05:45", "2026-06-01T01:30:00+05:45", 1.5, "202606010130"},
		{"Pacific/Apia", Length{Span: day}, "2011-12-31T12:00:00+14:00", "2011-12-31T00:00:00+14:00", 24, "20111231"},
	} {
		axis := Axis{Kind: Timestamptz, Zone: zone(t, c.zone)}
		cell := axis.Grid(c.length).Cell(at(t, c.moment))
		if !cell.From.Equal(at(t, c.starts)) || cell.To.Sub(cell.From).Hours() != c.hours || axis.Name(cell) != c.name {
			t.Errorf("%+v: got %v, named %s", c, cell, axis.Name(cell))
		}
	}
}

func TestCellsTileTime(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	lengths := []Length{{Span: 20 * time.Minute}, {Span: time.Hour}, {Span: 5 * time.Hour}, {Span: day}, {Span: 5 * day}, {Months: 1}}
	for _, name := range []string{"America/New_York", "America/Sao_Paulo", "America/Havana", "Australia/Lord_Howe", "Pacific/Apia", "Europe/Dublin"} {
		location := zone(t, name)
		for range 2000 {
			grid := Grid{lengths[random.IntN(len(lengths))], location}
			change, _ := time.Unix(random.Int64N(1<<32), 0).In(location).ZoneBounds()
			moment := change.Add(time.Duration(random.Int64N(int64(6*time.Hour))) - 3*time.Hour)
			cell := grid.Cell(moment)
			if !cell.Contains(moment) || !grid.Cell(cell.From).Equal(cell) || !grid.Cell(cell.To.Add(-1)).Equal(cell) || !grid.Cell(cell.To).From.Equal(cell.To) {
				t.Fatalf("%s, %s at %s: %v does not fit its neighbours", name, grid.Length, moment, cell)
			}
		}
	}
}

func TestWithout(t *testing.T) {
	got := Between(0, 10).Without([]Window{Between(8, 20), Between(-5, 1), Between(3, 4), Between(4, 6), Between(30, 40)})
	if want := []Window{Between(1, 3), Between(6, 8)}; !slices.EqualFunc(got, want, Window.Equal) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestWhereKeepsWithinTheColumnsType(t *testing.T) {
	for want, c := range map[string]struct {
		axis   Axis
		window Window
	}{
		"t >= '2147483000'":                      {Axis{Kind: Int4, Unit: time.Second}, Between(2147483000, 2147490000)},
		"false":                                  {Axis{Kind: Int8, Unit: time.Nanosecond}, Between(1e10, 2e10)},
		"t IS NOT NULL AND t < '-1000'":          {Axis{Kind: Int8, Unit: time.Millisecond}, Window{Min, time.Unix(-1, 0)}},
		"t >= '1970-01-01' AND t < '1970-01-02'": {Axis{Kind: Date}, Between(0, 3600)},
		"t IS NOT NULL":                          {Axis{Kind: Timestamp}, Always},
	} {
		if c.axis.Column = "t"; c.axis.Where(c.window) != want {
			t.Errorf("got %s, want %s", c.axis.Where(c.window), want)
		}
	}
}

func TestGuessUnit(t *testing.T) {
	if unit, err := GuessUnit([]string{"0", "1780000000000000"}); unit != time.Microsecond || err != nil {
		t.Errorf("got %s, %v", unit, err)
	}
	for _, values := range [][]string{{"20260601"}, {"1780000000", "1780000000000"}} {
		if unit, err := GuessUnit(values); err == nil {
			t.Errorf("%v passed for %s", values, unit)
		}
	}
}

func FuzzBounds(f *testing.F) {
	f.Add("FOR VALUES FROM ('2026-06-01 00:00:00+00') TO (MAXVALUE)", uint8(0))
	f.Add("FOR VALUES FROM ('0044-03-15 BC') TO ('2026-06-01')", uint8(2))
	f.Add("FOR VALUES FROM ('-5') TO (1780000000)", uint8(3))
	f.Add("FOR VALUES FROM (MINVALUE) TO ('9223372036854775807')", uint8(4))
	f.Fuzz(func(t *testing.T, text string, kind uint8) {
		axis := Axis{Kind: Kind(kind%5 + 1), Unit: time.Second}
		read := func(text string) (Window, error) {
			bounds, err := ParseBounds(text)
			if err != nil {
				return Window{}, err
			}
			return axis.Window(bounds)
		}
		first, err := read(text)
		if err != nil || axis.Clause(first) == "" {
			return
		}
		if again, err := read(axis.Clause(first)); err != nil || axis.Where(again) != axis.Where(first) {
			t.Errorf("%s became %s, and then %v, %v", text, axis.Clause(first), again, err)
		}
	})
}
