package serial

import (
	"fmt"

	"waybill/internal/keyspace"
)

// Verdict is the answer to a lane that has met a barrier.
type Verdict int

// The zero Verdict is Wait, so a verdict that was never set releases nothing.
const (
	Wait    Verdict = iota // ship what came before, back off, and ask about the same barrier
	Go                     // every earlier epoch has been pushed to its close
	Recover                // an earlier epoch can no longer finish: pass, and reconcile the range
)

func (v Verdict) String() string { return [...]string{"wait", "go", "recover"}[v] }

// Decision is a Verdict, and for status the reason for any but Go.
type Decision struct {
	Verdict Verdict
	Reason  string
}

// Load reads a target shard's present record of a placement.
type Load func(placement string) (Reached, error)

// Check decides whether a lane may pass a barrier. It fails closed: if the
// record cannot be read, the verdict is Wait.
func Check(b Barrier, load Load) Decision {
	switch b.Kind {
	case Close:
		return Decision{Verdict: Go}
	case Regain:
		return Decision{Recover, "its shard had missed the move"}
	}
	r, err := load(b.Placement)
	if err != nil {
		return Decision{Wait, fmt.Sprintf("cannot tell whether %s has shipped epoch %d: %v", b.Peer, b.Epoch-1, err)}
	}
	before := func(epoch int64) bool { return epoch < b.Epoch-1 }
	unfinished := keyspace.Intersect(b.Set(), r.Finished.Where(before))
	switch {
	case len(unfinished) == 0:
		return Decision{Verdict: Go}
	case len(keyspace.Intersect(unfinished, r.Lanes[b.Peer].Behind.Where(before))) == 0:
		return Decision{Recover, fmt.Sprintf("%s can no longer ship all of epoch %d", b.Peer, b.Epoch-1)}
	default:
		return Decision{Wait, fmt.Sprintf("%s has not shipped epoch %d up to its close", b.Peer, b.Epoch-1)}
	}
}
