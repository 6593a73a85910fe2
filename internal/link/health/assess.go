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
	"waybill/internal/progress"
)

// MaxHealthyLag is the lag at which a link is lagging.
const MaxHealthyLag = 10 * time.Second

const reconnecting = "reconnecting"

// limits are how old a link's evidence may be.
type limits struct{ lag, verifyEvery time.Duration }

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
func assess(spec state.Spec, lanes []laneFacts, paused bool, limits limits) Status {
	status := Status{State: Streaming, Health: Healthy}
	var stateReason string
	healthReasons := map[Health][]string{}
	var shipTimes, verifyTimes []*time.Time
	recoveries := map[string]int64{}
	for _, f := range lanes {
		lane := f.status(spec, paused)
		health, why := f.health(spec, lane, limits)
		lane.Verified = health != Diverged && lane.Available && f.doubt(limits) == ""
		if len(lanes) > 1 && why != "" {
			why = fmt.Sprintf("%s to %s: %s", f.from, f.to, why)
		}
		if why != "" && (health == Diverged || healthReasons[health] == nil) {
			healthReasons[health] = append(healthReasons[health], why)
		}
		if slices.Index(stateOrder, lane.State) < slices.Index(stateOrder, status.State) {
			status.State, stateReason = lane.State, lane.Reason
		}
		if slices.Index(healthOrder, health) < slices.Index(healthOrder, status.Health) {
			status.Health = health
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
		status.TargetUnread = status.TargetUnread || f.err != nil
		status.SourceUnread = status.SourceUnread || f.source.err != nil || f.source.slotUnknown
		status.Progress = progress.Sum(status.Progress, lane.Progress)
		status.Lanes = append(status.Lanes, lane)
	}
	for _, n := range recoveries {
		status.Recoveries += n
	}
	status.SafeTime, status.VerifiedAt = Oldest(shipTimes), Oldest(verifyTimes)
	healthReason := listed(healthReasons[status.Health], "; ")
	switch {
	case strings.Contains(stateReason, healthReason):
		status.Reason = stateReason
	case strings.Contains(healthReason, stateReason):
		status.Reason = healthReason
	case status.Health == Unavailable && strings.HasPrefix(stateReason, reconnecting):
		status.Reason = reconnecting + ": " + healthReason
	case status.Health == Unavailable:
		status.Reason = healthReason
	default:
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
		From: f.from, To: f.to, Available: f.outage() == nil, TargetUnread: f.err != nil,
		Cursor: f.stored.Last.LSN, RowsApplied: f.stored.RowsApplied,
	}
	lane.State, lane.Reason = f.state(spec, paused)
	lane.Reconnecting = lane.State == Waiting && strings.HasPrefix(lane.Reason, reconnecting)
	if !f.stored.ShipTime.IsZero() {
		lane.LastShipTime = new(f.stored.ShipTime.UTC())
	}
	if f.verdict != nil {
		lane.VerifiedAt = new(f.verdict.VerifiedAt.UTC())
		for _, d := range f.verdict.Differences {
			d.Advice = f.advise(spec, d)
			lane.Differences = append(lane.Differences, d)
		}
	}
	if !f.report.Alive() {
		return lane
	}
	lane.Owner = f.report.Owner
	if lane.Available {
		lane.InQueue = f.report.Backlog
	}
	if f.report.Progress != nil && (f.report.Working || lane.State == Copying || lane.State == Recovering) {
		lane.Progress = f.report.Progress.Share(len(spec.To.Shards))
	}
	return lane
}

// state is what the lane is doing, and why if that is not streaming.
func (f *laneFacts) state(spec state.Spec, paused bool) (State, string) {
	report, refusal := f.report, f.report.Notes[state.LoadNote]
	switch {
	case paused:
		return Paused, "paused; to go on, run " + spec.Command("resume")
	case f.stored.Held != "":
		return Blocked, (&state.Halt{Spec: spec, State: cursor.Held, Reason: f.stored.Held}).Error()
	case f.stored.Blocked != "":
		return Blocked, (&state.Halt{Spec: spec, State: cursor.Blocked, Reason: f.stored.Blocked}).Error()
	case f.outage() != nil && f.source.nodeRuns:
		return Waiting, reconnecting + ": " + f.outage().Error()
	case f.outage() != nil:
		return Stopped, f.outage().Error()
	case refusal != "" && f.stored.NeedsLoad():
		return Blocked, refusal
	case report.Alive() && report.State == job.Starting && f.stored.Phase != cursor.Ready:
		return Copying, job.Starting
	case report.Alive() && report.State == job.Starting:
		return Waiting, reconnecting
	case report.Alive() && (shown[report.State] != "" || report.Reason != ""):
		return cmp.Or(shown[report.State], Stopped), report.Reason
	case report.Owned && report.Owner != "" && report.State != state.Stopped:
		return Stopped, "its node has stopped reporting"
	case report.State == state.Stopped && report.Reason != "" && f.source.nodeRuns:
		return Waiting, reconnecting + " after this error: " + report.Reason
	case f.source.nodeRuns, report.Owned:
		return Waiting, reconnecting
	case report.State == state.Stopped && report.Reason != "":
		return Stopped, report.Reason
	}
	return Stopped, "no node is running"
}

// health is healthy only on the evidence of a recent, clean verification that nothing has outdated.
// The reason is "" if the lane's own says it all.
func (f *laneFacts) health(spec state.Spec, lane Lane, limits limits) (Health, string) {
	var driftSeen int64
	if f.verdict != nil {
		driftSeen = f.verdict.RowsDrifted
	}
	lag, shipped := f.lag()
	switch {
	case f.alarm != "" && len(lane.Differences) > 0:
		return Diverged, f.alarm + "; " + f.explain(spec)
	case f.alarm != "":
		return Diverged, f.alarm
	case len(lane.Differences) > 0:
		return Diverged, f.explain(spec)
	case f.stored.RowsDrifted > driftSeen:
		return Diverged, fmt.Sprintf("%d changes found no row or were skipped since the last verification; run %s",
			f.stored.RowsDrifted-driftSeen, spec.Command("verify", "--repair"))
	case f.outage() != nil:
		return Unavailable, f.outage().Error()
	case !shipped:
		return Lagging, "the first copy is not complete"
	case lag >= limits.lag:
		return Lagging, fmt.Sprintf("the target is %s behind", lag.Round(min(time.Second, limits.lag/10)))
	case f.report.Notes[state.TopicsNote] != "":
		return Lagging, "the standby of a topic is out of date: " + f.report.Notes[state.TopicsNote]
	case f.doubt(limits) != "":
		return Unverified, f.doubt(limits)
	case lane.State == Blocked, lane.State == Paused, lane.State == Stopped, lane.Reconnecting:
		return Lagging, "" // it is falling behind, however little so far
	}
	return Healthy, ""
}

// doubt is why the lane's last verification no longer vouches for it, or "".
func (f *laneFacts) doubt(limits limits) string {
	switch {
	case f.recoveryDue() != "":
		return "a recovery is due: " + f.recoveryDue()
	case f.verdict == nil:
		return "it has not been verified yet"
	case f.verdict.Recoveries != f.stored.Recoveries:
		return "it has not been verified since its last recovery"
	case f.verdict.RangesGained != f.stored.RangesGained:
		return "its last verification did not cover all that it holds now"
	case f.verdict.Age > 2*limits.verifyEvery.Seconds():
		return "its last verification is older than twice verify_every"
	}
	return ""
}
