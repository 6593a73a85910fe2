package source

import (
	"testing"

	"waybill/internal/cursor"
)

func TestTheSlotWaitsForEveryLaneUntilOneIsGivenUp(t *testing.T) {
	p := newPins(2)
	p.Move(0, 900, cursor.Landmark{})
	if p.GiveUpUnfed() || p.Confirmable() != 0 {
		t.Fatal("the slot moved for a lane whose cursor is unknown")
	}
	p.SetFed(0, true)
	p.Move(1, 500, cursor.Landmark{})
	if got := p.Confirmable(); got != 500 {
		t.Fatalf("confirmed %s", got)
	}
	if !p.GiveUpUnfed() || p.Confirmable() != 900 {
		t.Fatal("an absent lane still holds the slot")
	}
	if p.SetFed(1, true) {
		t.Error("a lane that was given up is fed without being judged again")
	}
	if got := p.HoldSlot(1, 500); got != 900 {
		t.Errorf("a returning lane was told that the slot is at %s, with 900 on its way", got)
	}
}
