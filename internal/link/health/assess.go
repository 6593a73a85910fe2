package health

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/link/state"
	"waybill/internal/pg"
)

// MaxHealthyLag is the lag at which a link is lagging.
const MaxHealthyLag = 10 * time.Second

// Worst first.
var (
	stateOrder  = []State{Blocked, Paused, Stopped, Copying, Recovering, Waiting, Streaming}
	healthOrder = []Health{Diverged, Unavailable, Lagging, Unverified, Healthy}
)

// shown is how users see what a lane's owner reports.
var shown = map[string]State{
	string(cursor.Copying): Copying, string(cursor.Recovering): Recovering,
	string(cursor.Streaming): Streaming, string(cursor.Isolating): Streaming,
	string(cursor.Blocked): Blocked, string(cursor.Held): Blocked, string(cursor.Stuck): Blocked,
	string(cursor.AwaitingSchema): Waiting, string(cursor.AtBarrier): Waiting, state.AwaitingMove: Waiting,
}

// assess judges a link by its worst lane. It does no I/O.
func assess(spec state.Spec, lanes []laneFacts, paused bool, verifyEvery time.Duration) Status {
	status := Status{State: Streaming, Health: Healthy}
	var stateReason, healthReason string
	var shipTimes, verifyTimes []*time.Time
	recoveries := map[string]int64{}
	for _, f := range lanes {
		lane := f.status(spec, paused)
		health, why := f.health(spec, verifyEvery)
		if len(lanes) > 1 {
			why = fmt.Sprintf("%s to %s: %s", f.from, f.to, why)
		}
		if slices.Index(stateOrder, lane.State) < slices.Index(stateOrder, status.State) {
			status.State, stateReason = lane.State, lane.Reason
		}
		if slices.Index(healthOrder, health) < slices.Index(healthOrder, status.Health) {
			status.Health, healthReason = health, why
		}
		// A lane that cannot be read is left out of the lag, but never out of the safe time.
		if lag, known := f.lag(); known && (status.LagSeconds == nil || lag.Seconds() > *status.LagSeconds) {
			status.LagSeconds = new(lag.Round(time.Millisecond).Seconds())
		}
		shipTimes, verifyTimes = append(shipTimes, lane.LastShipTime), append(verifyTimes, lane.VerifiedAt)
		if f.recoveryDue() != "" {
			status.RecoveriesPending++
		}
		// One lost slot is one recovery, however many lanes it feeds.
		recoveries[f.from] = max(recoveries[f.from], f.stored.Recoveries)
		status.RowsRecovered += f.stored.RowsRecovered
		status.RowsApplied += f.stored.RowsApplied
		status.RowsSaved += f.stored.RowsSaved
		status.RowsDiscarded += f.stored.RowsDiscarded
		status.RowsDrifted += f.stored.RowsDrifted
		status.Lanes = append(status.Lanes, lane)
	}
	for _, n := range recoveries {
		status.Recoveries += n
	}
	status.SafeTime, status.VerifiedAt = Oldest(shipTimes), Oldest(verifyTimes)
	status.Reason = cmp.Or(healthReason, stateReason)
	if healthReason != "" && stateReason != "" && status.Health != Unavailable {
		status.Reason = stateReason + "; " + healthReason
	}
	return status
}

// Oldest is nil if any time is unknown.
func Oldest(times []*time.Time) *time.Time {
	if len(times) == 0 || slices.Contains(times, nil) {
		return nil
	}
	return new(slices.MinFunc(times, func(a, b *time.Time) int { return a.Compare(*b) }).UTC())
}

func (f *laneFacts) outage() error { return cmp.Or(f.err, f.source.err) }

func (f *laneFacts) lag() (time.Duration, bool) {
	if f.outage() != nil || f.stored.ShipTime.IsZero() {
		return 0, false
	}
	return max(0, f.source.now.Sub(f.stored.ShipTime)), true
}

// recoveryDue is why the lane must recover, even if no node has noticed yet.
func (f *laneFacts) recoveryDue() string {
	switch slot := f.source.slot; {
	case f.stored.Recovery != "" || f.outage() != nil || f.stored.Phase != cursor.Ready:
		return f.stored.Recovery
	case !slot.Usable:
		return "the slot is gone"
	case slot.Confirmed > f.stored.Last.LSN && !f.report.Owned: // a running lane moves between the two reads
		return "the slot starts after the last transaction shipped"
	}
	return ""
}

func (f *laneFacts) status(spec state.Spec, paused bool) Lane {
	lane := Lane{
		From: f.from, To: f.to, Available: f.outage() == nil, Cursor: f.stored.Last.LSN, RowsApplied: f.stored.RowsApplied,
		State: Stopped, Reason: "no node is running",
	}
	if !f.stored.ShipTime.IsZero() {
		lane.LastShipTime = new(f.stored.ShipTime.UTC())
	}
	if f.verdict != nil {
		lane.VerifiedAt, lane.Differences = new(f.verdict.VerifiedAt.UTC()), f.verdict.Differences
	}
	alive := f.report.Alive()
	if alive {
		lane.Owner, lane.InQueue = f.report.Owner, f.report.Backlog
	}
	if alive && f.report.State == job.Starting {
		f.report.Reason = job.Starting
	}
	switch {
	case paused:
		lane.State, lane.Reason = Paused, "paused; to go on, run "+spec.Command("resume")
	case f.stored.Held != "":
		lane.State, lane.Reason = Blocked, (&state.Halt{Spec: spec, State: cursor.Held, Reason: f.stored.Held}).Error()
	case f.stored.Blocked != "":
		lane.State, lane.Reason = Blocked, (&state.Halt{Spec: spec, State: cursor.Blocked, Reason: f.stored.Blocked}).Error()
	case f.outage() != nil:
		lane.Reason, lane.InQueue = f.outage().Error(), 0
	case alive:
		lane.State, lane.Reason = cmp.Or(shown[f.report.State], Stopped), f.report.Reason
	case f.report.Owned:
		lane.Reason = "its node has stopped reporting"
	case f.report.State == state.Stopped && f.report.Reason != "":
		lane.Reason = f.report.Reason
	}
	return lane
}

// health is healthy only on the evidence of a recent, clean verification that nothing has outdated.
func (f *laneFacts) health(spec state.Spec, verifyEvery time.Duration) (Health, string) {
	var driftSeen int64
	if f.verdict != nil {
		driftSeen = f.verdict.RowsDrifted
	}
	lag, shipped := f.lag()
	switch {
	case f.alarm != "":
		return Diverged, f.alarm
	case f.verdict != nil && len(f.verdict.Differences) > 0:
		return Diverged, explain(spec, f.verdict.Differences[0])
	case f.stored.RowsDrifted > driftSeen:
		return Diverged, fmt.Sprintf("%d changes found no row or were skipped since the last verification; run %s",
			f.stored.RowsDrifted-driftSeen, spec.Command("verify", "--repair"))
	case f.outage() != nil:
		return Unavailable, f.outage().Error()
	case !shipped:
		return Lagging, "the first copy is not complete"
	case lag >= MaxHealthyLag:
		return Lagging, fmt.Sprintf("the target is %s behind", lag.Round(time.Second))
	case f.recoveryDue() != "":
		return Unverified, "a recovery is due: " + f.recoveryDue()
	case f.verdict == nil:
		return Unverified, "it has not been verified yet"
	case f.verdict.Recoveries != f.stored.Recoveries:
		return Unverified, "it has not been verified since its last recovery"
	case f.verdict.RangesGained != f.stored.RangesGained:
		return Unverified, "its last verification did not cover all that it holds now"
	case f.verdict.Age > 2*verifyEvery.Seconds():
		return Unverified, "its last verification is older than twice verify_every"
	}
	return Healthy, ""
}

// explain names a difference, and what would mend it.
func explain(spec state.Spec, d state.Difference) string {
	text := d.Table + " differs"
	if _, detail, outsideRows := strings.Cut(d.Detail, ":"); outsideRows {
		text += ":" + detail
	}
	switch {
	case d.Fix != "":
		text += "; to mend it, run " + d.Fix + " on the target"
	case !d.IsOf(pg.KindTable) || d.Ignore.Kind != "": // the others say what to do themselves
		text += "; to mend it, run " + spec.Command("verify", "--repair")
	}
	if d.Ignore.Kind != "" {
		text += d.Ignore.Hint()
	}
	return text
}
