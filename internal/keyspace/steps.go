package keyspace

import "iter"

// Interval is the positions from Start up to, and without, End. An empty End
// is past every key, so the zero Interval is everything.
type Interval struct {
	Start Position `json:"start"`
	End   Position `json:"end"`
}

// Contains reports whether the position is in the interval.
func (in Interval) Contains(p Position) bool { return in.Start <= p && (in.End == "" || p < in.End) }

// Steps gives every position a value: that of the last step at or before it,
// or the zero value. Steps are in order, and neighbours differ. It is immutable.
type Steps[V comparable] []Step[V]

// Step is where a value begins.
type Step[V comparable] struct {
	Start Position `json:"start"`
	Value V        `json:"value"`
}

// Set is a set of positions. The zero Set is empty.
type Set = Steps[bool]

// Set is the set of the interval's positions.
func (in Interval) Set() Set { return Set{}.With(in, true) }

// At returns the value at a position, in O(log n) and without allocating.
func (s Steps[V]) At(position []byte) (value V) {
	low, high := 0, len(s)
	for low < high {
		if middle := int(uint(low+high) >> 1); string(s[middle].Start) <= string(position) {
			low = middle + 1
		} else {
			high = middle
		}
	}
	if low == 0 {
		return value
	}
	return s[low-1].Value
}

// With returns the steps with one value throughout an interval.
func (s Steps[V]) With(in Interval, value V) Steps[V] {
	return s.Update(in, func(V) V { return value })
}

// Update returns the steps with change applied throughout an interval.
func (s Steps[V]) Update(in Interval, change func(V) V) Steps[V] {
	mask := Set{{in.Start, true}}
	if in.End != "" {
		mask = append(mask, Step[bool]{in.End, false})
	}
	return Combine(s, mask, func(value V, inside bool) V {
		if inside {
			return change(value)
		}
		return value
	})
}

// Where is the set of positions whose value passes a test.
func (s Steps[V]) Where(test func(V) bool) Set {
	return Combine(s, Set{}, func(value V, _ bool) bool { return test(value) })
}

// Pieces yields, in order, the intervals whose value is not the zero value.
func (s Steps[V]) Pieces() iter.Seq2[Interval, V] {
	return func(yield func(Interval, V) bool) {
		var zero V
		for i, step := range s {
			in := Interval{Start: step.Start}
			if i+1 < len(s) {
				in.End = s[i+1].Start
			}
			if step.Value != zero && !yield(in, step.Value) {
				return
			}
		}
	}
}

// Combine applies f to the values of a and b at every position.
func Combine[A, B, C comparable](a Steps[A], b Steps[B], f func(A, B) C) Steps[C] {
	var (
		out  Steps[C]
		x    A
		y    B
		last C
	)
	for at := Position(""); ; {
		if len(a) > 0 && a[0].Start == at {
			x, a = a[0].Value, a[1:]
		}
		if len(b) > 0 && b[0].Start == at {
			y, b = b[0].Value, b[1:]
		}
		if value := f(x, y); value != last {
			out, last = append(out, Step[C]{at, value}), value
		}
		switch {
		case len(a) == 0 && len(b) == 0:
			return out
		case len(b) == 0 || len(a) > 0 && a[0].Start < b[0].Start:
			at = a[0].Start
		default:
			at = b[0].Start
		}
	}
}

// Intersect is the positions in both sets.
func Intersect(a, b Set) Set { return Combine(a, b, func(x, y bool) bool { return x && y }) }
