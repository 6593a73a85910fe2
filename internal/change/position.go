// Package change is the vocabulary of a change stream: positions, snapshots,
// relations and rows. It does no I/O and reads no clock.
//
// Invariant: a value is never parsed on its way through. It stays the bytes
// that the source sent.
package change

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// LSN is a position in one cluster's write-ahead log.
type LSN uint64

func (l LSN) String() string { return fmt.Sprintf("%X/%X", uint32(l>>32), uint32(l)) }

// ParseLSN reads PostgreSQL's notation, such as 16/B374D848.
func ParseLSN(s string) (LSN, error) {
	high, low, _ := strings.Cut(s, "/")
	h, errHigh := strconv.ParseUint(high, 16, 32)
	l, errLow := strconv.ParseUint(low, 16, 32)
	if errHigh != nil || errLow != nil {
		return 0, fmt.Errorf("%q is not a log position", s)
	}
	return LSN(h<<32 | l), nil
}

// MarshalText writes PostgreSQL's notation.
func (l LSN) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText reads PostgreSQL's notation.
func (l *LSN) UnmarshalText(text []byte) (err error) {
	*l, err = ParseLSN(string(text))
	return err
}

// OID names a catalog object in one database.
type OID = uint32

// XID is a transaction id with its epoch, so it never wraps.
type XID uint64

// Widen gives a 32-bit id the epoch that puts it closest to near.
func Widen(id uint32, near XID) XID {
	distance := int64(int32(id - uint32(near)))
	if distance < 0 && XID(-distance) > near {
		return XID(id)
	}
	return XID(int64(near) + distance)
}

// Snapshot says which transactions had ended when it was taken.
type Snapshot struct {
	Xmin, Xmax XID
	Running    []XID // ascending
}

// ParseSnapshot reads the text of a pg_snapshot.
func ParseSnapshot(text string) (Snapshot, error) {
	parts := strings.Split(text, ":")
	if len(parts) != 3 {
		return Snapshot{}, fmt.Errorf("%q is not a snapshot", text)
	}
	fields := parts[:2]
	if parts[2] != "" {
		fields = slices.Concat(fields, strings.Split(parts[2], ","))
	}
	ids := make([]XID, len(fields))
	for i, field := range fields {
		id, err := strconv.ParseUint(field, 10, 64)
		if err != nil {
			return Snapshot{}, fmt.Errorf("%q is not a snapshot: %w", text, err)
		}
		ids[i] = XID(id)
	}
	slices.Sort(ids[2:])
	return Snapshot{Xmin: ids[0], Xmax: ids[1], Running: ids[2:]}, nil
}

func (s Snapshot) String() string {
	running := make([]string, len(s.Running))
	for i, id := range s.Running {
		running[i] = strconv.FormatUint(uint64(id), 10)
	}
	return fmt.Sprintf("%d:%d:%s", s.Xmin, s.Xmax, strings.Join(running, ","))
}

// Sees reports whether a committed top-level transaction is visible.
func (s Snapshot) Sees(id uint32) bool {
	wide := Widen(id, s.Xmax)
	if wide >= s.Xmax {
		return false
	}
	_, running := slices.BinarySearch(s.Running, wide)
	return !running
}
