package keyspace

import (
	"encoding/binary"
	"math/bits"
)

// The constants of PostgreSQL's hash partitioning.
const (
	hashSeed     = 0x7A5B22367996DCFD
	combineConst = 0x49a0f4dd15e5a8e3
)

// HashPosition is the position of a hash.
func HashPosition(hash uint64) Position {
	if hash == 0 {
		return ""
	}
	return Position(binary.BigEndian.AppendUint64(nil, hash))
}

func hashOf(position Position) uint64 {
	var padded [8]byte
	copy(padded[:], position)
	return binary.BigEndian.Uint64(padded[:])
}

// EqualHashStarts cuts the hashes into n equal intervals, and returns their starts.
func EqualHashStarts(n int) []Position {
	starts := make([]Position, n)
	for i := range starts {
		hash, _ := bits.Div64(uint64(i), 0, uint64(n))
		starts[i] = HashPosition(hash)
	}
	return starts
}

// combine folds one column's hash into the row's.
func combine(row, column uint64) uint64 { return row ^ (column + combineConst + row<<54 + row>>7) }

// hash is the type's extended hash function, as a little-endian server computes it.
func (t Type) hash(d datum) uint64 {
	if !t.numeric() {
		return hashBytes(d.bytes)
	}
	// Folding the halves this way makes integers of every width agree.
	folded := uint32(d.number) ^ uint32(d.number>>32)
	if d.number < 0 {
		folded = ^folded
	}
	s := newLookup3(4)
	s.a += folded
	return s.final()
}

func hashBytes(data []byte) uint64 {
	s := newLookup3(len(data))
	for ; len(data) >= 12; data = data[12:] {
		s = lookup3{s.a + word(data), s.b + word(data[4:]), s.c + word(data[8:])}.mix()
	}
	var tail [12]byte
	copy(tail[:], data)
	return lookup3{s.a + word(tail[:]), s.b + word(tail[4:]), s.c + word(tail[8:])<<8}.final()
}

func word(data []byte) uint32 { return binary.LittleEndian.Uint32(data) }

// lookup3 is the state of Bob Jenkins's hash of that name.
type lookup3 struct{ a, b, c uint32 }

func newLookup3(length int) lookup3 {
	start := 0x9e3779b9 + uint32(length) + 3923095
	return lookup3{start + hashSeed>>32, start + hashSeed&0xffffffff, start}.mix()
}

func (s lookup3) mix() lookup3 {
	a, b, c := s.a, s.b, s.c
	a, c = (a-c)^bits.RotateLeft32(c, 4), c+b
	b, a = (b-a)^bits.RotateLeft32(a, 6), a+c
	c, b = (c-b)^bits.RotateLeft32(b, 8), b+a
	a, c = (a-c)^bits.RotateLeft32(c, 16), c+b
	b, a = (b-a)^bits.RotateLeft32(a, 19), a+c
	c, b = (c-b)^bits.RotateLeft32(b, 4), b+a
	return lookup3{a, b, c}
}

func (s lookup3) final() uint64 {
	a, b, c := s.a, s.b, s.c
	c = (c ^ b) - bits.RotateLeft32(b, 14)
	a = (a ^ c) - bits.RotateLeft32(c, 11)
	b = (b ^ a) - bits.RotateLeft32(a, 25)
	c = (c ^ b) - bits.RotateLeft32(b, 16)
	a = (a ^ c) - bits.RotateLeft32(c, 4)
	b = (b ^ a) - bits.RotateLeft32(a, 14)
	c = (c ^ b) - bits.RotateLeft32(b, 24)
	return uint64(b)<<32 | uint64(c)
}
