package trust

import (
	"testing"

	"waybill/internal/change"
)

func seat(identity, address string) Seat {
	return Seat{Identity: identity, Server: "the server at " + address, Addresses: []string{address}}
}

func TestOnlyTheLinksOwnSourceIsRecoveredFromUnasked(t *testing.T) {
	shipped, known := Shipped{Cluster: "7/5", Timeline: 1}, seat("own", "east")
	same := History{Cluster: "7/5", Timeline: 1}
	promoted := History{Cluster: "7/5", Timeline: 2, Ancestors: map[int64]change.LSN{1: 100}}
	other := History{Cluster: "8/5", Timeline: 1}
	for name, c := range map[string]struct {
		history History
		now     Seat
		held    bool
	}{
		"a lost slot, or a restore in place":    {same, known, false},
		"a dropped waybill schema":              {same, seat("new", "east"), false},
		"a standby promoted elsewhere":          {promoted, seat("own", "standby"), false},
		"the same server by another name":       {same, Seat{"own", known.Server, []string{"localhost"}, ""}, false},
		"pg_upgrade in place":                   {other, known, false},
		"an unrelated database, or a dump":      {other, seat("new", "east"), true},
		"a snapshot started elsewhere":          {same, seat("own", "staging"), true},
		"a snapshot upgraded elsewhere":         {other, seat("own", "staging"), true},
		"a clone of the server's image, unused": {promoted, seat("new", "staging"), true},
	} {
		if why := Stranger(shipped, known, c.history, c.now); (why != "") != c.held {
			t.Errorf("%s: got %q", name, why)
		}
	}
}

func TestTooManyIsOverHalfAndOverAHundred(t *testing.T) {
	if TooMany(100, 100) || TooMany(500, 1000) || !TooMany(101, 101) || !TooMany(501, 1001) {
		t.Error("the limit is in the wrong place")
	}
}
