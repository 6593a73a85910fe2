// Package serial keeps each key's changes in order when its range moves between
// source shards. It decides, and does no I/O and reads no clock.
//
// Invariant: on one target shard, at most one lane may write a key at a time,
// and a lane gains that right only when the key's earlier epochs have been
// pushed to their close, or together with the duty to reconcile the key.
package serial

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"waybill/internal/keyspace"
)

// Kind says whether a Barrier starts or ends an epoch.
type Kind string

// A move writes a Close on the old owner, and then an Open on the new one.
const (
	Open  Kind = "open"
	Close Kind = "close"

	// Regain gives a shard a range whose Open it has lost, by a restore or a promotion. No lane passes one in a stream.
	Regain Kind = "regain"
)

// Barrier is a record in a source shard's log that starts or ends its ownership of a range.
//
// It names keys and not a range's id. So the epochs of a range's split and merge
// parents, which covered the same keys, are among those that it must follow.
type Barrier struct {
	Kind      Kind   `json:"kind"`
	Placement string `json:"placement"`
	keyspace.Interval
	Epoch int64  `json:"epoch"`
	Peer  string `json:"peer"` // the previous owner of an Open, the next of a Close
}

// format is the version of stored barriers and of stored Reached records.
const format = 1

// Encode writes the barrier as a shard stores it.
func (b Barrier) Encode() ([]byte, error) {
	return json.Marshal(struct {
		Format int `json:"format"`
		Barrier
	}{format, b})
}

// ParseBarrier reads what Encode wrote.
func ParseBarrier(data []byte) (Barrier, error) {
	var stored struct {
		Format int `json:"format"`
		Barrier
	}
	if err := json.Unmarshal(data, &stored); err != nil {
		return Barrier{}, fmt.Errorf("read a barrier: %w", err)
	}
	b := stored.Barrier
	if stored.Format != format || !slices.Contains([]Kind{Open, Close, Regain}, b.Kind) || b.Epoch < 1 || b.End != "" && b.End <= b.Start {
		return Barrier{}, fmt.Errorf("barrier %.200s is malformed, or from a later Waybill", data)
	}
	return b, nil
}

// Epochs gives each key an epoch. 0 is none.
type Epochs = keyspace.Steps[int64]

// Reached is what one target shard knows about one placement of the source. It
// commits with the cursors of that shard's lanes, and is immutable.
type Reached struct {
	// Finished is each key's last epoch of which nothing more may be applied.
	Finished Epochs `json:"finished"`

	// Lanes is by source shard.
	Lanes map[string]Lane `json:"lanes"`
}

// Lane is one source shard's part of a Reached, as of its lane's cursor.
type Lane struct {
	// Held is the epoch that the shard's next change to each key belongs to.
	Held Epochs `json:"held"`

	// Behind is each key's last epoch that the cursor has left behind, shipped or not.
	Behind Epochs `json:"behind"`
}

// Encode writes the record as a target shard stores it.
func (r Reached) Encode() ([]byte, error) {
	return json.Marshal(struct {
		Format int `json:"format"`
		Reached
	}{format, r})
}

// ParseReached reads what Encode wrote.
func ParseReached(data []byte) (Reached, error) {
	var stored struct {
		Format int `json:"format"`
		Reached
	}
	if err := json.Unmarshal(data, &stored); err != nil {
		return Reached{}, fmt.Errorf("read the reached epochs: %w", err)
	}
	if stored.Format != format {
		return Reached{}, fmt.Errorf("the reached epochs have format %d, and this program knows %d", stored.Format, format)
	}
	return stored.Reached, nil
}

// Live is the keys that a lane may write. Its changes to other keys belong to an
// epoch that a later owner has superseded: the lane discards and counts them.
func (r Reached) Live(lane string) keyspace.Set {
	return keyspace.Combine(r.Lanes[lane].Held, r.Finished, func(held, finished int64) bool { return held > finished })
}

// Abandoned is the keys whose last epoch a lane has left unfinished, and that no lane holds.
// Until one claims them, their changes are missing behind every cursor.
func (r Reached) Abandoned() (keys keyspace.Set) {
	var behind Epochs
	for _, l := range r.Lanes {
		behind = keyspace.Combine(behind, l.Behind, func(a, b int64) int64 { return max(a, b) })
	}
	keys = keyspace.Combine(behind, r.Finished, func(behind, finished int64) bool { return behind > finished })
	for lane := range r.Lanes {
		keys = keyspace.Combine(keys, r.Live(lane), func(left, live bool) bool { return left && !live })
	}
	return keys
}

// Effect is what the transaction that stores a new Reached must also do.
type Effect struct {
	// Reconcile is the keys whose rows the lane's stream does not account for.
	// The lane must record that it owes them a comparison by digest.
	Reconcile keyspace.Set

	// Evict is the lanes that have lost keys. They must commit nothing more
	// until they have read the new Reached.
	Evict []string
}

// Pass moves a lane over a barrier that Check has admitted. whole says that the
// lane owes no reconciliation of this placement, so that what it has shipped is complete.
func (r Reached) Pass(lane string, b Barrier, whole bool) (Reached, Effect) {
	l := r.Lanes[lane]
	if b.Kind == Open {
		l.Held = l.Held.With(b.Interval, b.Epoch)
		return r.claim(lane, l, b.Set())
	}
	if whole {
		// Keys that the lane did not hold have no history here, and stay unfinished.
		r.Finished = keyspace.Combine(keyspace.Intersect(r.Live(lane), b.Set()), r.Finished, func(live bool, finished int64) int64 {
			if live {
				return max(finished, b.Epoch)
			}
			return finished
		})
	}
	l.Held = l.Held.With(b.Interval, 0)
	l.Behind = l.Behind.Update(b.Interval, func(behind int64) int64 { return max(behind, b.Epoch) })
	return r.with(lane, l), Effect{}
}

// View is a source shard's own copy of the map, in some snapshot.
type View struct {
	Owned Epochs // the ranges that the shard owns
	Ended Epochs // each key's last epoch that has closed, on whichever shard
}

// Resume moves a lane to a snapshot without its stream, as a first copy or a
// recovery does. From then on the lane may not go back to its old cursor.
func (r Reached) Resume(lane string, view View) (Reached, Effect) {
	before := r.Lanes[lane]
	behind := keyspace.Combine(before.Behind, view.Ended, func(a, b int64) int64 { return max(a, b) })
	// A horizon cannot follow a range between shards: a move's rows may be older than it.
	gained := keyspace.Combine(view.Owned, before.Held, func(now, then int64) bool { return now != 0 && now != then })
	next, effect := r.claim(lane, Lane{Held: view.Owned, Behind: behind}, gained)
	effect.Reconcile = keyspace.Intersect(gained, next.Live(lane))
	return next, effect
}

// Rewind prepares Resume for a shard whose history has forked. Its epochs may have
// gone back, and what the target knows of later ones must not silence the lane.
func (r Reached) Rewind(lane string, view View) Reached {
	r.Finished = keyspace.Combine(r.Finished, view.Owned, func(finished, owned int64) int64 {
		if owned == 0 {
			return finished
		}
		return min(finished, owned-1)
	})
	return r.with(lane, Lane{})
}

// Rivals names the other lanes that hold a later epoch of keys which a shard says that it owns.
// Either they have gone back in time too, or that shard has missed a move and must not Rewind.
func (r Reached) Rivals(lane string, view View) (rivals []string) {
	for _, other := range slices.Sorted(maps.Keys(r.Lanes)) {
		later := keyspace.Combine(r.Lanes[other].Held, view.Owned, func(held, owned int64) bool { return owned > 0 && held > owned })
		if other != lane && len(later) > 0 {
			rivals = append(rivals, other)
		}
	}
	return rivals
}

// claim ends, for the keys that a lane has gained, every epoch before its own.
func (r Reached) claim(lane string, l Lane, gained keyspace.Set) (Reached, Effect) {
	earlier := keyspace.Combine(l.Held, gained, func(held int64, gained bool) int64 {
		if gained {
			return held - 1
		}
		return 0
	})
	effect := Effect{Reconcile: keyspace.Combine(r.Finished, earlier, func(finished, earlier int64) bool { return finished < earlier })}
	next := r.with(lane, l)
	next.Finished = keyspace.Combine(r.Finished, earlier, func(a, b int64) int64 { return max(a, b) })
	for _, other := range slices.Sorted(maps.Keys(r.Lanes)) {
		if other != lane && len(effect.Reconcile) > 0 && !slices.Equal(r.Live(other), next.Live(other)) {
			effect.Evict = append(effect.Evict, other)
		}
	}
	return next, effect
}

func (r Reached) with(lane string, l Lane) Reached {
	lanes := make(map[string]Lane, len(r.Lanes)+1)
	maps.Copy(lanes, r.Lanes)
	lanes[lane] = l
	return Reached{Finished: r.Finished, Lanes: lanes}
}
