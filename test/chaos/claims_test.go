//go:build linux

package chaos

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
)

// claims holds the bank's link to what it says, while the faults are in force.
type claims struct {
	*bank
	healthy, safeTimes atomic.Int64 // how many were checked

	mu       sync.Mutex
	receipts [branches * accountsPerBranch][]receipt // for each account, oldest first
}

// receipt is a version of an account, and a time by which it had committed.
type receipt struct {
	version int
	at      time.Time
}

// acknowledge takes an entry as "id|version|amount".
func (c *claims) acknowledge(entry string) {
	var id, version int
	_, err := fmt.Sscanf(entry, "%d|%d|", &id, &version)
	pgtest.Must(c.t, err)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receipts[id] = append(c.receipts[id], receipt{version, time.Now()})
}

// lacking names a change that had committed before a time, and that the target lacks. It reports false if it
// cannot tell: a server is down, or has crashed since the claim was made and so may have taken rows back with their cursor.
func (c *claims) lacking(shards []*pgtest.DB, before, claimedAt time.Time) (change string, known bool) {
	var arrived [len(c.receipts)]int
	// Twice over, since a move may take an account to a shard that has been read.
	for _, db := range slices.Concat(shards, shards) {
		rows, err := db.TryQuery(fmt.Sprintf(`SELECT id, version FROM account
			UNION ALL SELECT 0, 1 / (pg_postmaster_start_time() < '%s')::int - 1`, claimedAt.Format(time.RFC3339Nano)))
		if err != nil {
			return "", false
		}
		for _, row := range rows {
			idText, versionText, _ := strings.Cut(row, "|")
			id, _ := strconv.Atoi(idText)           // a failure reads as 0,
			version, _ := strconv.Atoi(versionText) // and so as a row that is missing
			arrived[id] = max(arrived[id], version)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, receipts := range c.receipts {
		for _, r := range slices.Backward(receipts) {
			if r.version <= arrived[id] {
				break
			}
			if r.at.Before(before) {
				return fmt.Sprintf("version %d of account %d, from %s", r.version, id, r.at.Format(time.StampMilli)), true
			}
		}
	}
	return "", true
}

// watchStatus checks, each time it is called, the newest of the statuses that one process prints.
func (c *claims) watchStatus() func() {
	shards, watch := sessions(c.west), c.waybill.Start("status", "bank", "--watch", "--json")
	return func() {
		lines := watch.TakeLines()
		if len(lines) == 0 {
			return
		}
		var printed struct{ Links []health.Status }
		if err := json.Unmarshal([]byte(lines[len(lines)-1]), &printed); err != nil || len(printed.Links) != 1 {
			c.t.Errorf("status printed %s: %v", lines[len(lines)-1], err)
			return
		}
		c.check(shards, printed.Links[0])
	}
}

// longestRead is how long before its read_at a status can have seen a target.
const longestRead = 20 * time.Second

func (c *claims) check(shards []*pgtest.DB, s health.Status) {
	healthy := s.Health == health.Healthy
	if healthy && (s.SafeTime == nil || s.VerifiedAt == nil || s.KnownAt != nil || s.ReadAt.Sub(*s.SafeTime) > health.MaxHealthyLag+longestRead) {
		c.t.Errorf("the link is healthy without evidence: %+v", s)
	}
	if s.SafeTime == nil || s.KnownAt != nil {
		return
	}
	// A lane that has shipped up to the safe time did so after it.
	change, known := c.lacking(shards, *s.SafeTime, *s.SafeTime)
	if change != "" {
		c.t.Errorf("the link is %s, and safe up to %s, but lacks %s: %+v", s.Health, s.SafeTime.Format(time.StampMilli), change, s)
	}
	if known {
		c.safeTimes.Add(1)
	}
	if known && healthy {
		c.healthy.Add(1)
	}
}

// wait insists on a wait that succeeds, and then wants every change from before it.
func (c *claims) wait() {
	began := time.Now()
	c.insist("wait", "--timeout", "30s")
	if change, _ := c.lacking(c.west, began, time.Now()); change != "" {
		c.t.Fatalf("wait exited 0, and the target lacks %s", change)
	}
}
