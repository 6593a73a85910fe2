package ledger

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"waybill/internal/blob"
	"waybill/internal/bucket/frame"
)

var rollFormat = frame.Format{Magic: "WBRL", Version: 1}

const rollName = "roll"

// Roll is the store's own record of which ledgers were deleted on purpose. A
// catalog that has lost its last commits can tell those from ledgers that are missing.
type Roll struct {
	Next ID   // it says nothing of this ledger and later ones
	Live []ID // ascending
}

// Retired reports that a ledger is no longer needed.
func (r Roll) Retired(id ID) bool {
	_, live := slices.BinarySearch(r.Live, id)
	return id < r.Next && !live
}

// WriteRoll replaces the roll. Call it before deleting the ledgers that it retires.
func (s *Shelf) WriteRoll(ctx context.Context, r Roll) error {
	raw := frame.AppendUints(nil, uint64(r.Next), uint64(len(r.Live)))
	var previous ID
	for _, id := range r.Live {
		raw, previous = frame.AppendUints(raw, uint64(id-previous)), id
	}
	var object bytes.Buffer
	if err := frame.NewWriter(&object).Finish(rollFormat, raw); err != nil {
		return err
	}
	return s.store.Put(ctx, s.prefix+rollName, &object, int64(object.Len()))
}

// ReadRoll returns the roll, or blob.ErrNotFound if none was ever written.
func (s *Shelf) ReadRoll(ctx context.Context) (Roll, error) {
	object, err := blob.Read(ctx, s.store, s.prefix+rollName)
	if err != nil {
		return Roll{}, err
	}
	d, err := rollFormat.Footer(bytes.NewReader(object), int64(len(object)))
	if err != nil {
		return Roll{}, fmt.Errorf("%s%s: %w", s.prefix, rollName, err)
	}
	return decodeRoll(d)
}

func decodeRoll(d *frame.Decoder) (Roll, error) {
	r := Roll{Next: ID(d.Uint())}
	var id ID
	for range d.Count() {
		id += ID(d.Uint())
		r.Live = append(r.Live, id)
	}
	if err := d.Close(); err != nil {
		return Roll{}, err
	}
	return r, nil
}
