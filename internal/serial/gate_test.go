package serial

import "fmt"

// Gate stands in for package cursor, in one simulated lane's way. Every entry of the lane's queue goes through
// it, with or without rows, and only an admitted entry may move the cursor. The
// zero Gate is ready to use.
type Gate struct {
	refused *Barrier
}

// Admit decides about the lane's next entry, which holds barrier b, or nil. Once
// a barrier is refused, the gate admits nothing else until it has passed: an
// empty entry that lies behind it cannot carry the cursor past.
func (g *Gate) Admit(b *Barrier, load Load) Decision {
	switch {
	case g.refused != nil && (b == nil || *b != *g.refused):
		return Decision{Wait, fmt.Sprintf("the barrier that opens epoch %d has not passed", g.refused.Epoch)}
	case b == nil:
		return Decision{Verdict: Go}
	}
	decision := Check(*b, load)
	if g.refused = nil; decision.Verdict == Wait {
		refused := *b
		g.refused = &refused
	}
	return decision
}
